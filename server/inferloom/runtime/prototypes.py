"""Asks the validators of prototypes whether they can run in a network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from inferloom.registry import Table
from inferloom.runtime.view import ModelView
from inferloom_client.layers import LayerGraph


class Prototype(NamedTuple):
    has_loops: bool
    has_cuda_source: bool
    validator: Callable[[Any], bool | str] | None


PROTOTYPES: Table[Prototype] = Table("prototype")


class _Unplaced(LayerGraph):
    """A network as it is before it is compiled, which is when validators are asked."""

    def __init__(self, name: str, model: ir.Model, backends: Sequence[str], precision: str) -> None:
        super().__init__(name or model.graph.name or "", ModelView(model, name, backends))
        self.backends, self.default_backend = tuple(backends), backends[0]
        self.default_format, self.precision = "LINEAR", precision


def unfit_prototypes(name: str, model: ir.Model, backends: Sequence[str], precision: str) -> dict[str, str]:
    """Those that cannot run in this network, each with the reason."""
    validators = {operator: each.validator for operator, each in PROTOTYPES.items() if each.validator}
    network = _Unplaced(name, model, backends, precision) if validators else None
    reasons = {}
    for operator, validator in validators.items():
        try:
            verdict = validator(network)
        except Exception as error:  # It is a plugin's code, and networks that never use the prototype must still load.
            verdict = f"its validator failed with {type(error).__name__}: {error}"
        if isinstance(verdict, str) or not verdict:
            reasons[operator] = verdict or "its validator refuses this network"
    for operator, each in PROTOTYPES.items():
        if not each.has_loops and "cuda" not in backends:
            reasons[operator] = f"it has only a CUDA kernel, and the back ends in use are {', '.join(backends)}"
    return reasons
