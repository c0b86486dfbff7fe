"""Runs the onnxruntime-genai builder.

Usage: build_decoder.py [--option NAME=VALUE] PRECISION SOURCE FOLDER [SOURCE FOLDER ...]
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download


def build(source: str, folder: str, precision: str, options: list[str]) -> None:
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    with tempfile.TemporaryDirectory() as cache:
        sys.argv[1:] = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", cache]
        sys.argv += ["--extra_options", "hf_token=false", *options]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--option", action="append", default=[])
    parser.add_argument("precision")
    parser.add_argument("places", nargs="+")
    arguments = parser.parse_args()
    for source, folder in zip(arguments.places[::2], arguments.places[1::2], strict=True):
        build(source, folder, arguments.precision, arguments.option)
