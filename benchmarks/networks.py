"""The real networks that are measured and tested, each fetched or exported once into the user's cache folder.

`python -m benchmarks.networks NAME` prints the path of one, and nothing else, on standard output.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from huggingface_hub import hf_hub_download
from platformdirs import user_cache_dir

NAMES = ("minilm", "resnet50", "bert", "vit")
CACHE = Path(user_cache_dir("inferloom-benchmarks"))

_PUBLISHED = {"minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}
_HERE = Path(__file__).parent


def path(name: str) -> Path:
    """The network's ONNX file. The first call makes it, and an interrupted call leaves no part of it behind."""
    if name not in NAMES:
        raise ValueError(f"no network is named {name!r}; expected one of {', '.join(NAMES)}")
    file = CACHE / f"{name}.onnx"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder, file.name)
            if name in _PUBLISHED:
                shutil.copyfile(hf_hub_download(*_PUBLISHED[name]), draft)
            else:
                _export(name, draft)
            draft.replace(file)
    return file


def _export(name: str, destination: Path) -> None:
    # PyTorch is large and brings thread pools of its own, so it stays out of the environment being measured.
    environment = CACHE / "export-environment"
    print(f"Exporting {name} with PyTorch, installed in {environment}. This happens once.", file=sys.stderr)
    venv.create(environment, symlinks=True, with_pip=True)
    python = environment / "bin" / "python"
    install = ["-m", "pip", "install", "--quiet", "--requirement", str(_HERE / "requirements-export.txt")]
    # -P keeps this folder's modules from shadowing those that PyTorch imports.
    export = ["-P", str(_HERE / "export.py"), name, str(destination)]
    for arguments in (install, export):
        subprocess.run([python, *arguments], stdout=sys.__stderr__, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the path of a network's ONNX file, making it if need be.")
    parser.add_argument("name", choices=NAMES)
    print(path(parser.parse_args().name))
