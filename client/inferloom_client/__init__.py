"""The client for an inferloom server: NumPy in and out, sync and async.

The names in `__all__` and the stubs in `inferloom_client.v1` are public. The other modules are shared with the
server and may change.
"""

from typing import TYPE_CHECKING

from inferloom_client._results import InferResult, ModelInfo, Piece, TokenLogprob
from inferloom_client.descriptors import Description, IOMode, MemoryPlacement, TensorDescriptor

if TYPE_CHECKING:
    from inferloom_client._clients import TLS, AsyncClient, Client, InferloomError

__all__ = [
    "TLS",
    "AsyncClient",
    "Client",
    "Description",
    "IOMode",
    "InferResult",
    "InferloomError",
    "MemoryPlacement",
    "ModelInfo",
    "Piece",
    "TensorDescriptor",
    "TokenLogprob",
]


def __getattr__(name: str) -> object:
    # The in-process runtime imports this package for its descriptors, and must not load gRPC with them.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from inferloom_client import _clients

    globals()[name] = getattr(_clients, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
