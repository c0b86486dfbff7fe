"""Teaches the digit classifier three signs from one picture each, by giving it a new last layer in a session.

inferloom serve examples/digits
python examples/swap_head.py
"""

import numpy as np
from drawings import draw, server_address

from inferloom_client import Client

SIGNS = ["plus", "cross", "box"]

with Client(server_address(__doc__)) as client, client.network("digits").session() as session:
    head = [layer for layer in session.layers if layer.op == "Gemm"][-1]
    session.set_input("image", draw(*(f"bold {sign}" for sign in SIGNS)))
    examples = session.tensor(head.input_slots[0].tensor)

    session.set_input("image", draw(*(f"slim {sign}" for sign in SIGNS)))
    print("As digits:", *session.run()["probabilities"].argmax(axis=1))

    # Each new class scores how well a picture's features line up with those of its example.
    session.set_weights(head, "B", examples / np.linalg.norm(examples, axis=1, keepdims=True), reshape=True)
    session.set_weights(head, "C", np.zeros(len(SIGNS)), reshape=True)
    print("As signs:", *(SIGNS[index] for index in session.run()["probabilities"].argmax(axis=1)))
    print(f"That run computed only {' and '.join(session.executed)}")
