"""Gradients of softmax and the normalisations."""

from collections.abc import Sequence
from typing import Any

from inferloom.graph import sizes
from inferloom.ops.emit import Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, others, unbroadcast
from inferloom.ops.normalisation import layer_axes, softmax_axes


@differentiates("Softmax", "LogSoftmax")
def _softmax(site: Site, g: Expression, x: Expression) -> Gradients:
    axes, y = [site.call["axis"]] if site.call.version >= 13 else softmax_axes(site.call, x), site.y
    yield y * (g - (g * y).sum(axes)) if site.call.name == "Softmax" else g - site.out.Exp(y) * g.sum(axes)


def _standardised(
    site: Site, g: Expression, x: Expression, axes: Sequence[int], centres: bool = True
) -> tuple[Expression, Expression]:
    """`x` with mean 0 and variance 1 along `axes`, and the gradient of `x` if `g` is the gradient of that."""
    centred = x - x.mean(axes) if centres else x
    inverse = 1 / site.out.Sqrt((centred * centred).mean(axes) + site.call["epsilon"])
    normal = centred * inverse
    return normal, inverse * ((g - g.mean(axes) if centres else g) - normal * (g * normal).mean(axes))


@differentiates("LayerNormalization", "RMSNormalization")
def _layer(site: Site, g: Expression, x: Expression, scale: Expression, bias: Any = None) -> Gradients:
    site.require_first_only()
    centres = site.call.name == "LayerNormalization"
    normal, gradient = _standardised(site, (g * scale).to(x.dtype), x, layer_axes(site.call, x), centres)
    yield gradient
    yield unbroadcast(g * normal.to(g.dtype), site.y, scale)
    yield bias and unbroadcast(g, site.y, bias)


def _per_channel(vector: Expression, x: Expression) -> Expression:
    return vector.to(x.dtype).reshape([-1, *[1] * (x.rank - 2)])


@differentiates("InstanceNormalization", "GroupNormalization")
def _grouped(site: Site, g: Expression, x: Expression, scale: Expression, bias: Expression) -> Gradients:
    if site.call.name == "GroupNormalization" and site.call.version < 21:
        raise ValueError("its gradient needs operator set 21, where each channel has its own scale")
    groups = site.call.get("num_groups", x.shape[1])
    shape = (x.shape[0], groups, sizes.floor_divide(sizes.product(x.shape[1:]), groups))
    normal, gradient = _standardised(site, (g * _per_channel(scale, x)).reshape(shape), x.reshape(shape), [2])
    yield gradient.reshape(x.shape)
    yield (g * normal.reshape(x.shape)).sum(others(x.rank, [1]), keep=False)
    yield g.sum(others(x.rank, [1]), keep=False)


@differentiates("BatchNormalization")
def _batch(site: Site, g: Expression, x: Expression, *statistics: Expression) -> Gradients:
    if site.call["training_mode"] or len(site.results) > 1 or site.call.get("spatial", 1) != 1:
        raise ValueError("its gradient is only for inference, with one statistic for each channel")
    scale, _, mean, variance = (_per_channel(each, x) for each in statistics)
    inverse = 1 / site.out.Sqrt(variance + site.call["epsilon"])
    gradient, normal = g * (scale * inverse), (x - mean) * inverse
    yield gradient
    for each, term in zip(statistics, (g * normal, g, -gradient, -0.5 * gradient * normal * inverse), strict=True):
        yield term.sum(others(x.rank, [1])).reshape([-1]).to(each.dtype)


@differentiates("LpNormalization")
def _unit_length(site: Site, g: Expression, x: Expression) -> Gradients:
    axes, y, is_sum = [site.call["axis"]], site.y, site.call["p"] == 1
    length = x.reduce("ReduceL1" if is_sum else "ReduceL2", axes)
    yield site.out.Where(length > 0, (g - (site.out.Sign(x) if is_sum else y) * (g * y).sum(axes)) / length, 0)
