"""Gradients of the operators that combine all the elements along some axes."""

from collections.abc import Callable
from typing import Any

from inferloom.graph.sizes import product
from inferloom.ops.emit import Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates
from inferloom.ops.reductions import reduced_axes


def _reduction(names: str, gradient: Callable[[Expression, Expression, Expression, list[int]], Expression]) -> None:
    """`gradient` takes the result's gradient, the input, the result and the axes. Reduced axes are kept, as 1."""

    @differentiates(*names.split())
    def rule(site: Site, g: Expression, x: Expression, listed: Any = None) -> Gradients:
        rank, y = x.rank, site.y
        axes = reduced_axes(site.call, *site.facts)
        if not site.call.get("keepdims", 1):
            kept = [1 if axis in axes else x.shape[axis] for axis in range(rank)]
            g, y = g.reshape(kept), y.reshape(kept)
        yield gradient(g, x, y, axes)


def _mean(g: Expression, x: Expression, y: Expression, axes: list[int]) -> Expression:
    return (g / g.out.number(product(x.shape[axis] for axis in axes), g.dtype)).expand(x.shape)


def _extreme(g: Expression, x: Expression, y: Expression, axes: list[int]) -> Expression:
    """Elements that tie share the gradient."""
    hits = g.out.Equal(x, y).to(g.dtype)
    return hits * (g / hits.sum(axes))


def _product(g: Expression, x: Expression, y: Expression, axes: list[int]) -> Expression:
    """The product of the other elements, found without dividing by zero."""
    out = g.out
    is_zero = out.Equal(x, 0)
    zeros, safe = is_zero.to(g.dtype), out.Where(is_zero, 1, x)
    return out.Where(out.Equal(zeros.sum(axes), zeros), g * safe.reduce("ReduceProd", axes) / safe, 0)


_reduction("ReduceSum", lambda g, x, y, axes: g.expand(x.shape))
_reduction("ReduceMean GlobalAveragePool", _mean)
_reduction("ReduceMax ReduceMin GlobalMaxPool", _extreme)
_reduction("ReduceProd", _product)
_reduction("ReduceL1", lambda g, x, y, axes: g * g.out.Sign(x))
_reduction("ReduceL2", lambda g, x, y, axes: x * g.out.Where(y > 0, g / y, 0))
_reduction("ReduceSumSquare", lambda g, x, y, axes: 2 * g * x)
_reduction("ReduceLogSum", lambda g, x, y, axes: (g * g.out.Exp(-y)).expand(x.shape))
_reduction("ReduceLogSumExp", lambda g, x, y, axes: g * g.out.Exp(x - y))


@differentiates("CumSum")
def _cumulative_sum(site: Site, g: Expression, x: Expression, axis: Expression) -> Gradients:
    yield site.out.CumSum(g, axis, exclusive=site.call["exclusive"], reverse=int(not site.call["reverse"]))
