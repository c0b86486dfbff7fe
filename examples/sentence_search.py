"""Finds the sentences closest in meaning to a query, with MiniLM.

inferloom serve minilm=hf://Xenova/all-MiniLM-L6-v2
python examples/sentence_search.py "What should I cook tonight?"
"""

import argparse
import sys

import numpy as np

from inferloom_client import Client, InferloomError

SENTENCES = [
    "Simmer the lentils with garlic and serve them over rice for dinner.",
    "The night train to Vienna leaves from platform four.",
    "Our goalkeeper saved two penalties in the final.",
    "Heavy rain and strong winds are expected tomorrow.",
    "The central bank raised interest rates again.",
    "A kitten fell asleep on the warm windowsill.",
    "Restart the router if the connection keeps dropping.",
    "The telescope found water vapour on a distant planet.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="what to search (default: eight samples)")
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    arguments = parser.parse_args()

    with Client(arguments.server) as client:
        vectors = client.embed("minilm", [arguments.query, *arguments.sentences])

    similarities = vectors[1:] @ vectors[0]
    for index in np.argsort(-similarities)[:3]:
        print(f"{similarities[index]:5.2f}  {arguments.sentences[index]}")


if __name__ == "__main__":
    try:
        main()
    except InferloomError as error:
        sys.exit(str(error))
