"""Finds pictures that look alike, by the features that a classifier computes before its last layer.

inferloom serve examples/digits
python examples/inner_embeddings.py
"""

import numpy as np
from drawings import draw, server_address

from inferloom_client import Client

NAMES = ["bold seven", "bold one", "bold zero", "slim seven", "slim one", "slim zero"]

with Client(server_address(__doc__)) as client:
    network = client.network("digits")
    head = [layer for layer in network.layers if layer.op == "Gemm"][-1]
    features = head.input_slots[0].tensor
    embeddings = network.run({"image": draw(*NAMES)}, outputs=[features])[features]

embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
for name, similarities in zip(NAMES[:3], embeddings[:3] @ embeddings[3:].T, strict=True):
    print(f"{name} is most like {NAMES[3 + similarities.argmax()]} ({similarities.max():.2f})")
