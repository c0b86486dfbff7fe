"""Joins resizing, normalising, ResNet-50 and the choice of five classes into one model that takes raw pixels.

inferloom serve resnet50="$(python -m benchmarks.networks resnet50)"
python examples/pixels_to_top5.py examples/coffee.jpg
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from classify_photo import CROP, DEVIATION, MEAN, SIDE, fetch_labels
from PIL import Image, ImageOps

from inferloom_client import Client, InferloomError


def serve_top5(client: Client) -> None:
    """Serves `top5`, from uint8 [batch, height, width, 3] to `probabilities` and `classes`, each [batch, 5]."""
    with client.workspace() as sym:
        op, outer = sym.op, round(SIDE / CROP)
        pixels = sym.variable("pixels", shape=("batch", "height", "width", 3), dtype="uint8")
        image = op.Transpose((op.Cast(pixels, to="float32") / 255 - MEAN) / DEVIATION, perm=[0, 3, 1, 2])
        image = op.Resize(
            image, sizes=[outer, outer], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_smaller"
        )
        logits = sym.from_model("resnet50")(pixel_values=op.CenterCropPad(image, [SIDE, SIDE], axes=[2, 3]))
        sym.serve("top5", op.TopK(op.Softmax(logits), [5]), output_names=["probabilities", "classes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    arguments = parser.parse_args()

    with Image.open(arguments.photo) as photo:
        pixels = np.asarray(ImageOps.exif_transpose(photo).convert("RGB"))
    with Client(arguments.server) as client:
        serve_top5(client)
        result = client.infer("top5", {"pixels": pixels[None]})

    labels = fetch_labels()
    for probability, index in zip(result["probabilities"][0], result["classes"][0], strict=True):
        print(f"{probability:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    try:
        main()
    except (InferloomError, OSError) as error:
        sys.exit(str(error))
