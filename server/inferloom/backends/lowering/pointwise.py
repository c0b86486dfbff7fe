"""Lowerings of the operators whose every result depends on one element of each input."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.backends.lowering.base import Kind, floats_only, lowers
from inferloom.backends.lowering.terms import FLOAT64, Check, Constant, Term, apply, where
from inferloom.ops.base import Call


def _pointwise(name: str, function: Callable[..., Term], **traits: Any) -> None:
    lowers(Kind.POINTWISE, name, **traits)(function)


def _plain(function: Callable[..., Term]) -> Callable[..., Term]:
    return lambda call, *operands: function(*operands)


def _folding(function: str) -> Callable[..., Term]:
    return lambda call, *operands: functools.reduce(functools.partial(apply, function), operands)


def _clamp(x: Term, low: Any, high: Any) -> Term:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _sigmoid(x: Term) -> Term:
    return apply("sigmoid", x)


def _divide(call: Call, a: Term, b: Term) -> Term:
    if a.dtype.kind == "f":
        return a / b
    return where(Check(~b.equals(0), call.label, "an integer is divided by zero"), a / b, 0)


def _remainder(call: Call, a: Term, b: Term) -> Term:
    rest = apply("fmod", a, b) if a.dtype.kind == "f" else a - _divide(call, a, b) * b
    if call["fmod"]:
        return rest
    return where(rest.equals(0), where(b < 0, -abs(rest), abs(rest)), where((rest < 0).equals(b < 0), rest, rest + b))


def _shift(call: Call, x: Term, amount: Term) -> Term:
    bits = 8 * x.dtype.itemsize
    # Two to the power of the amount, from the amount's own bits.
    places = (1 << place for place in range(bits.bit_length() - 1))
    power = functools.reduce(
        operator.mul, (where((amount & n).equals(0), 1, Constant(1 << n, x.dtype)) for n in places)
    )
    fits = (amount >= 0) & (amount < bits)
    if call["direction"] == "LEFT":
        return where(fits, x * power, 0)
    shifted = where(fits, where(x < 0, _flipped(x), x) / power, 0)
    return where(x < 0, _flipped(shifted), shifted)


def _flipped(x: Term) -> Term:
    return -x - 1


def _odd(function: Callable[[Term], Term]) -> Callable[[Term], Term]:
    """`function` is given magnitudes."""

    def extended(x: Term) -> Term:
        y = function(abs(x))
        return where(x < 0, -y, where(x.equals(0), x, y))

    return extended


def _cosh(x: Term) -> Term:
    # By its root, since exp(x) overflows before half of it does.
    root = apply("exp", abs(x) * 0.5)
    return 0.5 * root * root + 0.5 / (root * root)


def _sinh(x: Term) -> Term:
    grown = apply("expm1", x)
    return where(x > 20, _cosh(x), 0.5 * (grown + grown / (grown + 1)))


def _inverse_hyperbolic(x: Term, rest: Term) -> Term:
    """log(1 + rest), which for a large x is log(2x)."""
    return where(x > 1e9, apply("log", x) + math.log(2), apply("log1p", rest))


def _power(call: Call, base: Term, exponent: Term) -> Term:
    if isinstance(exponent, Constant) and exponent.value in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [base] * int(exponent.value))
    wide = base.dtype if exponent.dtype == base.dtype else FLOAT64
    return apply("pow", base.to(wide), exponent.to(wide)).to(base.dtype)


def _clip(call: Call, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    return _clamp(x, call["min"], call["max"]) if call.version < 11 else _clamp(x, low, high)


def _gelu(call: Call, x: Term) -> Term:
    if call["approximate"] == "tanh":
        return x * _sigmoid(x * (1 + 0.044715 * x * x) * (2 * math.sqrt(2 / math.pi)))
    return apply("gelu", x)


def _is_infinite(call: Call, x: Term) -> Term:
    return (x.equals(np.inf) & bool(call["detect_positive"])) | (x.equals(-np.inf) & bool(call["detect_negative"]))


def _elu(call: Call, x: Term) -> Term:
    return where(x < 0, call["alpha"] * apply("expm1", x), x)


def _cast_refusal(call: Call, x: Any) -> str | None:
    is_twice = x.dtype == FLOAT64 and call["to"] == ir.DataType.FLOAT16
    return "float64 would be rounded twice on its way to float16" if is_twice else None


for _name, _operator in {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "Equal": Term.equals,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.invert,
    "Where": where,
}.items():
    _pointwise(_name, _plain(_operator))  # type: ignore[arg-type]

for _name in ("Atan", "Ceil", "Cos", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "Round", "Sin", "Sqrt", "Tanh"):
    _pointwise(_name, _plain(functools.partial(apply, _name.lower())), refusal=floats_only)

_COMPOSED: dict[str, Callable[..., Term]] = {
    "Acos": lambda x: 2 * apply("atan", apply("sqrt", (1 - x) / (1 + x))),
    "Acosh": lambda x: _inverse_hyperbolic(x, x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1)),
    "Asin": lambda x: apply("atan", x / apply("sqrt", (1 - x) * (1 + x))),
    "Asinh": _odd(lambda x: _inverse_hyperbolic(x, x + x * x / (1 + apply("sqrt", 1 + x * x)))),
    "Atanh": _odd(lambda x: 0.5 * apply("log1p", 2 * x / (1 - x))),
    "BitwiseAnd": operator.and_,
    "BitwiseNot": _flipped,
    "BitwiseOr": operator.or_,
    "BitwiseXor": lambda a, b: (a | b) - (a & b),
    "Cosh": _cosh,
    "Sinh": _odd(_sinh),
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
}
for _name, _function in _COMPOSED.items():
    _pointwise(_name, _plain(_function))

_pointwise("Div", _divide)
_pointwise("Mod", _remainder)
_pointwise("BitShift", _shift)
_pointwise("Min", _folding("minimum"))
_pointwise("Max", _folding("maximum"))
_pointwise("Sum", _folding("add"))
_pointwise("Mean", lambda call, *terms: _folding("add")(call, *terms) / len(terms))
_pointwise("Pow", _power, refusal=floats_only)
_pointwise("Clip", _clip)
_pointwise("Xor", lambda call, a, b: ~a.equals(b))
_pointwise("IsNaN", lambda call, x: ~x.equals(x))
_pointwise("IsInf", _is_infinite)
_pointwise("Reciprocal", lambda call, x: 1 / x)
_pointwise("Sigmoid", _plain(_sigmoid))
_pointwise("Sign", lambda call, x: where(x > 0, 1, where(x < 0, -1, x)))
_pointwise("Relu", lambda call, x: apply("maximum", x, 0))
_pointwise("LeakyRelu", lambda call, x: where(x < 0, x * call["alpha"], x))
_pointwise("PRelu", lambda call, x, slope: where(x < 0, x * slope, x))
_pointwise("Elu", _elu)
_pointwise("Selu", lambda call, x: call["gamma"] * _elu(call, x))
_pointwise("HardSigmoid", lambda call, x: _clamp(x * call["alpha"] + call["beta"], 0, 1))
_pointwise("HardSwish", lambda call, x: x * _clamp(x * (1 / 6) + 0.5, 0, 1))
_pointwise("Softplus", lambda call, x: apply("maximum", x, 0) + apply("log1p", apply("exp", -abs(x))))
_pointwise("Gelu", _gelu)
_pointwise("Cast", lambda call, x: x.to(ir.DataType(call["to"]).numpy()), refusal=_cast_refusal)
