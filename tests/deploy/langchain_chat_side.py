"""Runs where langchain-openai is: `URL MODEL TEXT` prints the answer and its tokens, whole and then streamed."""

import functools
import json
import operator
import sys

from langchain_openai import ChatOpenAI

url, model, text = sys.argv[1:]
chat = ChatOpenAI(base_url=url, api_key="unused", model=model, temperature=0, max_tokens=20, stream_usage=True)
answers = chat.invoke(text), functools.reduce(operator.add, chat.stream(text))
print(json.dumps([[answer.content, answer.usage_metadata["output_tokens"]] for answer in answers]))
