"""Tensors carried from one run to the next, for a session or for a served sequence. They stay where they were made."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.backends.resident import Resident
from inferloom.ops.mutation import STATE, declared_state
from inferloom.runtime.signature import Signature


class State:
    """`pairs` gives, for each input that is carried, the output that it takes its next value from."""

    def __init__(self, signature: Signature) -> None:
        self.pairs: dict[str, str] = {}
        self._signature = signature
        self._initial: dict[str, np.ndarray] = {}
        self._carried: dict[str, Any] = {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values().values())

    @property
    def is_plain(self) -> bool:
        """Whether it is arrays that keep their shapes."""
        grows = any(self._signature.growth.axes(*pair) for pair in self.pairs.items())
        return not grows and not any(isinstance(tensor, Resident) for tensor in self._carried.values())

    def keep(self, output: str, input: str) -> None:
        self._signature.check_outputs([output])
        self._signature.zeros(input, {}, output)
        self.pairs[input] = output

    def keep_declared(self, model: ir.Model) -> None:
        for input, output in declared_state(model).items():
            self.keep(output, input)

    def declare(self, model: ir.Model) -> None:
        if self.pairs:
            model.metadata_props[STATE] = json.dumps(self.pairs)

    def start_from(self, input: str, array: np.ndarray) -> None:
        """For the next run, and after each `reset`."""
        self._carried.pop(input, None)
        self._initial[input] = array

    def reset(self) -> None:
        self._carried = {}

    def values(self) -> dict[str, Any]:
        """Of the carried inputs that have one: arrays, or resident tensors."""
        return {name: array for name, array in (self._initial | self._carried).items() if name in self.pairs}

    def feeds(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """For the next run. An input with no value and no default is zeros that fit the `shapes` of the others."""
        known = self.values()
        if missing := self.pairs.keys() - known.keys() - self._signature.optional:
            others = {name: shape for name, shape in shapes.items() if name not in self.pairs}
            others |= {name: array.shape for name, array in known.items()}
            known |= {name: self._signature.zeros(name, others, self.pairs[name]) for name in missing}
        return known

    def advance(self, results: Mapping[str, Any]) -> None:
        """After a run that succeeded, with the `state` of its request. Nobody may write to the tensors afterwards."""
        self._carried = {input: results[output] for input, output in self.pairs.items()}
