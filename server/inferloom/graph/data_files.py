"""Finds a model's external data, and refuses a path or a link that leads to some other file of the machine's.

The kernel resolves the folders, since a link's text does not always say where it leads: KServe gives a model from an
image as a link through /proc/PID/root, which reads as "/".
"""

import os
import re
from pathlib import Path

from inferloom.errors import InvalidModelError

# The hub's cache keeps a file among its repository's blobs, or if it came by Xet, among those that all of them share.
_HUB_BLOB = re.compile(r"(?P<cache>.*)/(?:models--[^/]+/blobs|blobs/[0-9a-f]{2})/[0-9a-f]{40,}")


def find_data_file(model_file: Path, location: str, about: str) -> Path:
    """`about` begins the error."""
    path = model_file.parent / location
    if not Path(location).is_absolute() and ".." not in Path(location).parts:
        if not os.path.isfile(path):
            raise InvalidModelError(f"{about}, which is missing from the model's folder")
        data, model = _follow(path), _follow(model_file)
        if _is_under(data, model_file.parent) or _is_under(data, model.parent) or _share_a_hub_cache(data, model):
            return path
    raise InvalidModelError(f"{about}, which is outside the model's folder")


def _follow(file: Path) -> Path:
    """A path of the same file whose last part is not a link."""
    return _follow(file.parent / file.readlink()) if file.is_symlink() else file


def _is_under(file: Path, home: Path) -> bool:
    folder = file.parent
    while not folder.samefile(home):
        if folder.samefile(folder / ".."):
            return False
        folder /= ".."
    return True


def _share_a_hub_cache(data: Path, model: Path) -> bool:
    first, second = (_HUB_BLOB.fullmatch(os.path.realpath(file)) for file in (data, model))
    return first is not None and second is not None and first["cache"] == second["cache"]
