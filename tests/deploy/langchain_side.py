"""Runs where langchain-openai is: `URL MODEL TEXT...` prints the texts' vectors, and then the first one again."""

import json
import sys

from langchain_openai import OpenAIEmbeddings

url, model, *texts = sys.argv[1:]
embeddings = OpenAIEmbeddings(base_url=url, api_key="unused", model=model, check_embedding_ctx_length=False)
print(json.dumps([*embeddings.embed_documents(texts), embeddings.embed_query(texts[0])]))
