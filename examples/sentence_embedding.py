"""Adds mean pooling and normalisation to a served MiniLM, so that the server answers with one vector a sentence.

inferloom serve minilm=hf://Xenova/all-MiniLM-L6-v2
python examples/sentence_embedding.py "What should I cook tonight?"
"""

import argparse
import sys

import numpy as np
from sentence_search import SENTENCES
from tokenizers import Padding, Tokenizer

from inferloom_client import Client, InferloomError


def serve_embedder(client: Client) -> None:
    """Serves `embedder`, from `input_ids` and `attention_mask` to `embedding`, float32 [batch, 384]."""
    with client.workspace() as sym:
        op, tokens = sym.op, sym.from_model("minilm")
        ids, mask = (tokens.internals()[name] for name in ("input_ids", "attention_mask"))
        tokens.compose(token_type_ids=ids * 0)
        weights = op.Unsqueeze(op.Cast(mask, to="float32"), [2])
        mean = op.ReduceSum(tokens * weights, [1], keepdims=0) / op.ReduceSum(weights, [1], keepdims=0)
        sym.serve("embedder", mean / op.ReduceL2(mean, [1]), output_names=["embedding"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="what to search (default: eight samples)")
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2").compile()
    encodings = tokenizer.encode_batch([arguments.query, *arguments.sentences], padding=Padding())
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    with Client(arguments.server) as client:
        serve_embedder(client)
        vectors = client.infer("embedder", inputs)["embedding"]

    similarities = vectors[1:] @ vectors[0]
    for index in np.argsort(-similarities)[:3]:
        print(f"{similarities[index]:5.2f}  {arguments.sentences[index]}")


if __name__ == "__main__":
    try:
        main()
    except InferloomError as error:
        sys.exit(str(error))
