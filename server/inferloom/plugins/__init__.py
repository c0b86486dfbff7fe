"""The registry, and all that a plugin may use. docs/plugins.md is the manual.

PLUGIN_API = 1

def register(registry):
    registry.add_activation("example.Square", lambda call, x: x * x)
"""

from inferloom.plugins.backends import Backend
from inferloom.plugins.classes import Registry
from inferloom.plugins.importing import API_VERSION
from inferloom.plugins.loops import Element, Loop, Operand
from inferloom.plugins.operators import Call, TensorInfo
from inferloom.plugins.rewrites import Match

__all__ = [
    "API_VERSION",
    "Backend",
    "Call",
    "Element",
    "Loop",
    "Match",
    "Operand",
    "Registry",
    "TensorInfo",
    "registry",
]

registry = Registry()
