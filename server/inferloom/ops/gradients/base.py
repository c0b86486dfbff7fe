"""What a gradient rule is.

A rule is given a `Site`, the gradient of the node's first result, and the node's inputs. It gives the gradient of each
input in turn, or None for one that has no influence, and may stop early for the same reason. As a generator it is only
run as far as the last input whose gradient is wanted. It raises ValueError for a case that it does not cover.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.base import Call
from inferloom.ops.emit import INDEX, Emitter, Expression
from inferloom.registry import Table

Gradients = Iterable[Expression | None]
Rule = Callable[..., Gradients]
GRADIENTS: Table[Rule] = Table("gradient rule")

_Rule = TypeVar("_Rule", bound=Rule)


class Site:
    """One node as its rule sees it. `gradients` has one for each result, or None where nothing depends on it."""

    def __init__(self, node: ir.Node, out: Emitter, gradients: Sequence[Expression | None]) -> None:
        self.call, self.out, self.gradients = Call(node), out, gradients
        self._node = node
        self.results = [out.old(value) for value in node.outputs]
        self.y = self.results[0]

    @property
    def facts(self) -> list[Any]:
        """The inputs' facts, for the helpers that the operator's own definition uses. Their ranks are known."""
        return [value and self.out.old(value).ranked for value in self._node.inputs]

    def require_first_only(self) -> None:
        if any(self.gradients[1:]):
            raise ValueError("only its first result has a gradient rule")


def differentiates(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        for name in names:
            GRADIENTS.add(name, rule)
        return rule

    return register


def sum_to(g: Expression, shape: Sequence[Size], target: Sequence[Size]) -> Expression:
    """Undo a broadcast: `g`, which has `shape`, summed down to `target`."""
    if tuple(shape) == tuple(target):
        return g
    split: list[Size] = []
    summed = []
    for size, wanted in zip(shape, (1,) * (len(shape) - len(target)) + tuple(target), strict=True):
        if size == wanted or (isinstance(wanted, int) and wanted != 1):
            split.append(size)
            continue
        summed.append(len(split))
        # A size that is not known yet is either 1 or the whole, so the axis is its repeats times that size.
        split += [size] if wanted == 1 else [sizes.choose(sizes.equal(wanted, 1), size, 1), wanted]
    return (g if len(split) == len(shape) else g.reshape(split)).sum(summed).reshape(target)


def unbroadcast(g: Expression, y: Expression, x: Expression) -> Expression:
    """`g`, which is shaped like `y`, summed down to the shape of `x`."""
    if y.fact.shape is not None and x.fact.shape is not None:
        return sum_to(g, y.shape, x.shape)
    out = g.out
    shape = out.shape_of(x)
    missing = out.Shape(out.Shape(g, dtype=INDEX)) - out.Shape(shape)
    whole = out.Concat(out.Expand(out.constant(1, INDEX), missing), shape, axis=0)
    axes = out.NonZero(out.Equal(whole, 1), dtype=INDEX).reshape([-1])
    return out.Reshape(out.ReduceSum(g, axes, noop_with_empty_axes=1), shape, allowzero=1)


def others(rank: int, axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)) - set(axes))
