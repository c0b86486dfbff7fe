"""Says what a photo shows, with ResNet-50.

inferloom serve resnet50="$(python -m benchmarks.networks resnet50)"
python examples/classify_photo.py examples/coffee.jpg
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from inferloom_client import Client, InferloomError

REPOSITORY = "microsoft/resnet-50"

# From the repository's preprocessor_config.json.
SIDE = 224
CROP = 0.875
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def read_photo(file: Path) -> np.ndarray:
    """The middle of the photo, upright and normalised, as float32 [1, 3, 224, 224]."""
    with Image.open(file) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    outer = round(SIDE / CROP)
    middle = ImageOps.crop(ImageOps.fit(upright, (outer, outer)), (outer - SIDE) // 2)
    pixels = (np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def fetch_labels() -> dict[str, str]:
    """ImageNet's class names, by index."""
    return json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--server", default="localhost:8001", metavar="HOST:PORT")
    arguments = parser.parse_args()

    with Client(arguments.server) as client:
        logits = client.infer("resnet50", {"pixel_values": read_photo(arguments.photo)})["logits"][0]

    odds = np.exp(logits - logits.max())
    probabilities = odds / odds.sum()
    labels = fetch_labels()
    for index in np.argsort(-probabilities)[:3]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    try:
        main()
    except (InferloomError, OSError) as error:
        sys.exit(str(error))
