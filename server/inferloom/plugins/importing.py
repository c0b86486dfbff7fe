"""Finds plugin modules, and checks that each is one."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from inferloom.errors import InvalidArgumentError

# A release adds to the plugin API and takes nothing away, so it loads the plugins of every version up to its own.
API_VERSION = 1

# A module, its name, or the path of its file.
Plugin = ModuleType | str | os.PathLike[str]

_ENTRY_POINTS = "inferloom.plugins"


class Candidate(NamedTuple):
    name: str
    # Of its package, if it was installed as one.
    version: str
    load: Callable[[], ModuleType]


def installed() -> Iterator[Candidate]:
    yield named("inferloom.plugins.onnxruntime")._replace(name="onnxruntime")
    for point in sorted(metadata.entry_points(group=_ENTRY_POINTS), key=lambda point: point.name):
        yield Candidate(point.name, point.dist.version if point.dist else "", point.load)


def named(plugin: Plugin) -> Candidate:
    if isinstance(plugin, ModuleType):
        return Candidate(plugin.__name__, "", lambda: plugin)
    text = os.fspath(plugin)
    if isinstance(plugin, str) and not text.endswith(".py") and os.sep not in text:
        return Candidate(text, "", lambda: importlib.import_module(text))
    path = Path(text).expanduser().resolve()
    return Candidate(path.stem, "", lambda: _run_file(path))


def api_version(module: ModuleType) -> int:
    """Raises if `module` is not a plugin that this release can load."""
    if not callable(getattr(module, "register", None)):
        raise InvalidArgumentError("it is not a module with a function register(registry)")
    needed = getattr(module, "PLUGIN_API", None)
    if type(needed) is not int or needed < 1:
        raise InvalidArgumentError(f"it must state the API version that it needs, as in PLUGIN_API = {API_VERSION}")
    if needed > API_VERSION:
        raise InvalidArgumentError(
            f"it needs plugin API {needed}, and this release has {API_VERSION}; upgrade inferloom"
        )
    return needed


def _run_file(path: Path) -> ModuleType:
    """Under a name of its own, so that a file called random.py hides no other module."""
    name = f"inferloom plugin {path}".replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path / "__init__.py" if path.is_dir() else path)
    if spec is None or spec.loader is None or not os.path.isfile(spec.origin or ""):
        raise InvalidArgumentError(f"there is no Python file or package at {path}")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
