"""Draws which parts of a photo decide its class, from the gradient of a served ResNet-50.

inferloom serve resnet50="$(python -m benchmarks.networks resnet50)"
python examples/saliency.py examples/coffee.jpg saliency.png
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from classify_photo import DEVIATION, MEAN, fetch_labels, read_photo
from PIL import Image

from inferloom_client import Client, InferloomError


def serve_saliency(client: Client) -> None:
    """Serves `saliency`, from ResNet-50's input to the best `class` and a `heat` map, [batch, 1, 224, 224]."""
    with client.workspace() as sym:
        op, logits = sym.op, sym.from_model("resnet50")
        (slope,) = sym.gradient(op.ReduceMax(logits, [1]), logits.internals()["pixel_values"])
        heat = op.AveragePool(op.ReduceMax(abs(slope), [1]), kernel_shape=[7, 7], pads=[3, 3, 3, 3])
        best = op.ArgMax(logits, axis=1, keepdims=0)
        sym.serve("saliency", sym.group([best, heat]), output_names=["class", "heat"])


def draw(image: np.ndarray, heat: np.ndarray) -> Image.Image:
    """The photo, and beside it the same with what does not matter left dark."""
    photo = image.transpose(1, 2, 0) * DEVIATION + MEAN
    low, high = np.percentile(heat, [20, 97])
    light = np.clip((heat - low) / max(high - low, 1e-30), 0.05, 1)[..., None]
    return Image.fromarray(np.rint(np.hstack([photo, photo * light]).clip(0, 1) * 255).astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    arguments = parser.parse_args()

    images = read_photo(arguments.photo)
    with Client(arguments.server) as client:
        serve_saliency(client)
        result = client.infer("saliency", {"pixel_values": images})

    draw(images[0], result["heat"][0, 0]).save(arguments.picture, "PNG")
    print(f"{arguments.picture} shows what makes it {fetch_labels()[str(result['class'][0])]}")


if __name__ == "__main__":
    try:
        main()
    except (InferloomError, OSError) as error:
        sys.exit(str(error))
