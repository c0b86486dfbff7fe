"""Finds the axes along which a network grows a state, such as the length of a KV cache. They start empty."""

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import fact
from inferloom.graph.layers import name_of
from inferloom.graph.sizes import Shape
from inferloom.ops.base import Call
from inferloom.passes.base import INFERRING, Context, apply_passes
from inferloom.passes.specialise import specialise

_Shapes = dict[str, Shape | None]


class Growth:
    """Shapes are inferred when they are first needed, and then for all the declared outputs at once."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._inputs = model, {name_of(value): value for value in model.graph.inputs}
        self._inferred: dict[str, tuple[_Shapes, Shape | None]] = {}
        self._axes: dict[tuple[str, str], frozenset[int]] = {}

    def axes(self, input: str, output: str) -> frozenset[int]:
        """Those on which `output` is longer than an `input` of 0 or 1. If its size is unknown, those of a Concat."""
        if (input, output) not in self._axes:
            shape = self._inputs[input].shape
            is_fixed = shape is None or shape.is_static()
            self._axes[input, output] = frozenset(() if is_fixed else self._find(input, output))
        return self._axes[input, output]

    def _find(self, input: str, output: str) -> list[int]:
        if output not in self._inferred:
            self._infer(output)
        inputs, after = self._inferred[output]
        before = inputs.get(input) or ()
        given = sizes.symbols_of(size for shape in inputs.values() for size in shape or ())
        concats = [node for node in self._inputs[input].consumers() if node.op_type == "Concat"]

        def grows(axis: int, own: sizes.Atom) -> bool:
            if after is None or len(after) != len(before) or not sizes.symbols_of([after[axis]]) <= given:
                return any(Call(node).get("axis", 0) % len(before) == axis for node in concats)
            longer = (sizes.evaluate(after[axis], dict.fromkeys(given, 1) | {own: size}) > size for size in (0, 1))
            return own in sizes.symbols_of([after[axis]]) and all(longer)

        return [axis for axis, size in enumerate(before) if (own := sizes.as_symbol(size)) and grows(axis, own)]

    def _infer(self, output: str) -> None:
        names = list(dict.fromkeys([output, *map(name_of, self._model.graph.outputs)]))
        graph = specialise(self._model, names, ())
        apply_passes(graph, INFERRING, Context())
        inputs = {name_of(value): fact(value).shape for value in graph.inputs}
        self._inferred |= {name: (inputs, fact(value).shape) for name, value in zip(names, graph.outputs, strict=True)}
