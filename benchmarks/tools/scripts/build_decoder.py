"""Runs the onnxruntime-genai builder. Usage: build_decoder.py REPOSITORY PRECISION FOLDER."""

import runpy
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

if __name__ == "__main__":
    source, precision, folder = sys.argv[1:]
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    with tempfile.TemporaryDirectory() as cache:
        sys.argv[1:] = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", cache]
        sys.argv += ["--extra_options", "hf_token=false"]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
