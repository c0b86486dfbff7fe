"""Gradients of the operators whose every result depends on one element of each input."""

import math
from collections.abc import Callable
from typing import Any

from inferloom.ops.emit import Expression
from inferloom.ops.gradients.base import Gradients, Site, differentiates, unbroadcast


def _unary(name: str, gradient: Callable[[Site, Expression, Expression, Expression], Expression]) -> None:
    """`gradient` takes the site, the result's gradient, the input and the result."""
    differentiates(name)(lambda site, g, x: [gradient(site, g, x, site.y)])


def _broadcasting(*names: str) -> Callable[[Callable[..., Gradients]], None]:
    """For a rule whose gradients are all shaped like the result."""

    def register(rule: Callable[..., Gradients]) -> None:
        @differentiates(*names)
        def summed(site: Site, g: Expression, *inputs: Expression) -> Gradients:
            for x, gradient in zip(inputs, rule(site, g, *inputs), strict=False):
                is_whole = all(each is x or each is None or each.fact.shape == () for each in inputs)
                yield gradient and (gradient if is_whole else unbroadcast(gradient, site.y, x))

    return register


def _gelu(site: Site, g: Expression, x: Expression, y: Expression) -> Expression:
    out, root = site.out, math.sqrt(2 / math.pi)
    if site.call["approximate"] == "tanh":
        t = out.Tanh(root * x * (1 + 0.044715 * x * x))
        return g * 0.5 * (1 + t + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x))
    return g * 0.5 * (1 + out.Erf(x * math.sqrt(0.5)) + x * root * out.Exp(-0.5 * x * x))


def _selu(site: Site, g: Expression, x: Expression, y: Expression) -> Expression:
    gamma = site.call.get("gamma", 1)
    return g * site.out.Where(x > 0, gamma, y + gamma * site.call["alpha"])


def _mish(site: Site, g: Expression, x: Expression, y: Expression) -> Expression:
    t = site.out.Tanh(site.out.Softplus(x))
    return g * (t + x * (1 - t * t) * site.out.Sigmoid(x))


def _swish(site: Site, g: Expression, x: Expression, y: Expression) -> Expression:
    s = site.out.Sigmoid(x * site.call["alpha"])
    return g * (s + site.call["alpha"] * y * (1 - s))


def _square(x: Expression) -> Expression:
    return x * x


_unary("Neg", lambda s, g, x, y: -g)
_unary("Abs", lambda s, g, x, y: g * s.out.Sign(x))
_unary("Exp", lambda s, g, x, y: g * y)
_unary("Log", lambda s, g, x, y: g / x)
_unary("Sqrt", lambda s, g, x, y: g * 0.5 / y)
_unary("Reciprocal", lambda s, g, x, y: -g * y * y)
_unary("Sin", lambda s, g, x, y: g * s.out.Cos(x))
_unary("Cos", lambda s, g, x, y: -g * s.out.Sin(x))
_unary("Tan", lambda s, g, x, y: g * (1 + y * y))
_unary("Tanh", lambda s, g, x, y: g * (1 - y * y))
_unary("Erf", lambda s, g, x, y: g * (2 / math.sqrt(math.pi)) * s.out.Exp(-x * x))
_unary("Sigmoid", lambda s, g, x, y: g * y * (1 - y))
_unary("Softplus", lambda s, g, x, y: g * s.out.Sigmoid(x))
_unary("Softsign", lambda s, g, x, y: g / _square(1 + s.out.Abs(x)))
# From the result, so that the input need not be stored and the activation stays fused with what precedes it.
_unary("Relu", lambda s, g, x, y: s.out.Where(y > 0, g, 0))
_unary("LeakyRelu", lambda s, g, x, y: s.out.Where(x > 0, g, g * s.call["alpha"]))
_unary("Elu", _selu)
_unary("Selu", _selu)
_unary("HardSigmoid", lambda s, g, x, y: s.out.Where((y > 0) & (y < 1), g * s.call["alpha"], 0))
_unary("HardSwish", lambda s, g, x, y: s.out.Where(x <= -3, 0, s.out.Where(x < 3, g * (x / 3 + 0.5), g)))
_unary("Gelu", _gelu)
_unary("Mish", _mish)
_unary("Swish", _swish)
differentiates("Floor", "Ceil", "Round", "Sign")(lambda site, g, x: [])
differentiates("Cast", "CastLike")(lambda site, g, x, *like: [g.to(x.dtype)])

_broadcasting("Add", "Sum")(lambda site, g, *terms: [g] * len(terms))
_broadcasting("Mean")(lambda site, g, *terms: [g / len(terms)] * len(terms))
_broadcasting("Sub")(lambda site, g, a, b: [g, -g])
_broadcasting("Mul")(lambda site, g, a, b: [g * b, g * a])
_broadcasting("Div")(lambda site, g, a, b: [g / b, -g * site.y / b])
_broadcasting("Where")(lambda site, g, test, a, b: [None, site.out.Where(test, g, 0), site.out.Where(test, 0, g)])
_broadcasting("PRelu")(lambda site, g, x, slope: [site.out.Where(x > 0, g, g * slope), site.out.Where(x > 0, 0, g * x)])


@_broadcasting("Pow")
def _power(site: Site, g: Expression, base: Expression, exponent: Expression) -> Gradients:
    out, power = site.out, exponent.to(g.dtype)
    yield out.Where(out.Equal(power, 0), 0, g * power * out.Pow(base, power - 1))
    yield out.Where(out.Equal(base, 0), 0, g * site.y * out.Log(base.to(g.dtype))).to(exponent.dtype)


@_broadcasting("Min", "Max")
def _extreme(site: Site, g: Expression, *inputs: Expression) -> Gradients:
    """Inputs that tie share the gradient."""
    hits = [site.out.Equal(x, site.y).to(g.dtype) for x in inputs]
    share = g / site.out.Sum(*hits)
    return (share * hit for hit in hits)


@_broadcasting("Clip")
def _clip(site: Site, g: Expression, x: Expression, low: Any = None, high: Any = None) -> Gradients:
    out = site.out
    yield out.Where(out.Equal(x, site.y), g, 0)
    yield low and out.Where((x < low) & out.Equal(low, site.y), g, 0)
    yield high and out.Where((out.Max(x, low) if low else x) > high, g, 0)
