"""Compiles ONNX networks for the machine it runs on, and serves them over gRPC.

network = inferloom.load("model.onnx")
network.run({"input_ids": ids})
"""

import importlib
from typing import TYPE_CHECKING, Any

from inferloom.errors import Error
from inferloom.registry import INSTALLERS as _INSTALLERS

if TYPE_CHECKING:
    from inferloom import symbol
    from inferloom.runtime.loaders import Checkpoint
    from inferloom.runtime.network import Network, load
    from inferloom_client.descriptors import TensorDescriptor

__all__ = ["Checkpoint", "Error", "Network", "TensorDescriptor", "load", "symbol"]

# Imported on first use, so that a command which only talks to a server does not wait for the compiler.
_HOMES = {
    "Checkpoint": "inferloom.runtime.loaders",
    "Network": "inferloom.runtime.network",
    "TensorDescriptor": "inferloom_client.descriptors",
    "load": "inferloom.runtime.network",
}


def _import_plugins() -> None:
    from inferloom.plugins import registry

    registry.import_plugins()


_INSTALLERS.append(_import_plugins)


def __getattr__(name: str) -> Any:
    if name in ("onnx_backend", "symbol"):
        return importlib.import_module(f"inferloom.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'inferloom' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
