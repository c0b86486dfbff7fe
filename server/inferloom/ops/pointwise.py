"""Operators whose every result depends on one element of each input."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import Call, Tensor, define, elements, widened
from inferloom.ops.composing import Wire, Writer, composes

PLAIN_TYPES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def broadcast_shapes(call: Call, *inputs: Tensor) -> Shape:
    return call.broadcast(*(each.shape for each in inputs if each is not None))


def _pointwise(
    name: str, function: Callable[..., Any], on_size: Callable[..., Size] | None = None, **traits: Any
) -> None:
    """`function` and `on_size` take the call and then the operands: arrays for one, single sizes for the other."""

    def compute(call: Call, *inputs: np.ndarray | None) -> np.ndarray:
        broadcast_shapes(call, *inputs)
        result = np.asarray(function(call, *(each if each is None else widened(each) for each in inputs)))
        like: Any = inputs[-1] if name == "Where" else inputs[0]
        return result if result.dtype == bool else result.astype(like.dtype, copy=False)

    def on_sizes(call: Call, *inputs: Fact) -> Any:
        operands: list[Any] = [elements(each) for each in inputs]
        if on_size is None or any(each is None for each in operands):
            return None
        return np.frompyfunc(functools.partial(on_size, call), len(operands), 1)(*operands)

    define(name, compute, broadcast_shapes, on_sizes, is_pointwise=True, **traits)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *operands: function(*operands)


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda call, *operands: functools.reduce(function, operands)


def erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _divide(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    a, b = np.broadcast_arrays(a, b)
    call.require(int(b.all()), "an integer is divided by zero")
    return (a - np.fmod(a, b)) // b


def _divide_sizes(call: Call, a: Size, b: Size) -> Size:
    call.assume(sizes.both(sizes.at_most(0, a), sizes.less(0, b)))
    return sizes.floor_divide(a, b)


def _remainder(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu":
        call.require(int(np.broadcast_arrays(a, b)[1].all()), "an integer is divided by zero")
    return np.fmod(a, b) if call["fmod"] else np.mod(a, b)


def _shift(call: Call, x: np.ndarray, amount: np.ndarray) -> np.ndarray:
    # NumPy treats an amount that is negative or too large as ONNX does.
    return np.left_shift(x, amount) if call["direction"] == "LEFT" else np.right_shift(x, amount)


def _power(call: Call, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu" and (exponent >= 0).all():
        return np.power(base, exponent.astype(base.dtype))
    return np.power(base.astype(np.float64), exponent.astype(np.float64))


def _clip(call: Call, x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    if call.version < 11:
        low, high = call["min"], call["max"]
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _gelu(call: Call, x: np.ndarray) -> np.ndarray:
    if call["approximate"] == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def _is_infinite(call: Call, x: np.ndarray) -> np.ndarray:
    return ((x == np.inf) & bool(call["detect_positive"])) | ((x == -np.inf) & bool(call["detect_negative"]))


_pointwise("Add", _plain(np.add), lambda call, a, b: a + b)
_pointwise("Sub", _plain(np.subtract), lambda call, a, b: a - b)
_pointwise("Mul", _plain(np.multiply), lambda call, a, b: a * b)
_pointwise("Div", _divide, _divide_sizes)
_pointwise(
    "Mod", _remainder, lambda call, a, b: a - _divide_sizes(call, a, b) * b, covers=lambda call: call["fmod"] in (0, 1)
)
_pointwise("BitShift", _shift, covers=lambda call: call["direction"] in ("LEFT", "RIGHT"))
_pointwise("Neg", _plain(np.negative), lambda call, a: -a)
_pointwise("Abs", _plain(np.abs), lambda call, a: sizes.maximum(a, -a))
_pointwise("Min", _folding(np.minimum), _folding(sizes.minimum))
_pointwise("Max", _folding(np.maximum), _folding(sizes.maximum))
_pointwise("Sum", _folding(np.add))
_pointwise("Mean", lambda call, *terms: functools.reduce(np.add, terms) / len(terms))
_pointwise("Pow", _power)
_pointwise("Clip", _clip)

_pointwise("Equal", _plain(np.equal), _plain(sizes.equal))
_pointwise("Less", _plain(np.less), _plain(sizes.less))
_pointwise("LessOrEqual", _plain(np.less_equal), _plain(sizes.at_most))
_pointwise("Greater", _plain(np.greater), lambda call, a, b: sizes.less(b, a))
_pointwise("GreaterOrEqual", _plain(np.greater_equal), lambda call, a, b: sizes.at_most(b, a))
_pointwise("And", _plain(np.logical_and), _plain(sizes.both))
_pointwise("Or", _plain(np.logical_or), _plain(sizes.either))
_pointwise("Xor", _plain(np.logical_xor))
_pointwise("Not", _plain(np.logical_not), lambda call, a: 1 - a)
_pointwise("Where", _plain(np.where), _plain(sizes.choose))
_pointwise("IsNaN", _plain(np.isnan))
_pointwise("IsInf", _is_infinite)

for _name, _function in {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Ceil": np.ceil,
    "Cosh": np.cosh,
    "Cos": np.cos,
    "Erf": erf,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sigmoid": _sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}.items():
    _pointwise(_name, _plain(_function))  # type: ignore[arg-type]

_pointwise("Relu", lambda call, x: np.maximum(x, 0))
_pointwise("LeakyRelu", lambda call, x: np.where(x < 0, x * call["alpha"], x))
_pointwise("PRelu", lambda call, x, slope: np.where(x < 0, x * slope, x))
_pointwise("Elu", lambda call, x: np.where(x < 0, call["alpha"] * np.expm1(x), x))
_pointwise("Selu", lambda call, x: call["gamma"] * np.where(x < 0, call["alpha"] * np.expm1(x), x))
_pointwise("HardSigmoid", lambda call, x: np.clip(x * call["alpha"] + call["beta"], 0, 1))
_pointwise("HardSwish", lambda call, x: x * np.clip(x / 6 + 0.5, 0, 1))
_pointwise("Softplus", lambda call, x: np.logaddexp(0, x))
_pointwise("Gelu", _gelu, covers=lambda call: call["approximate"] in ("none", "tanh"))


def element_type(number: int) -> np.dtype:
    """The type that an attribute names."""
    if number not in list(ir.DataType)[1:]:
        raise ValueError(f"{number} is not one of ONNX's element types")
    return ir.DataType(number).numpy()


def _cast(call: Call, x: np.ndarray) -> np.ndarray:
    dtype = element_type(call["to"])
    if dtype.hasobject:
        return x if x.dtype.hasobject else np.array([_text(number) for number in x.flat], object).reshape(x.shape)
    if x.dtype.hasobject:
        # Through Python's int, since float64 does not hold every int64.
        numbers = [int(text) if text.strip().lstrip("+-").isdigit() else float(text) for text in x.flat]
        x = np.array(numbers).reshape(x.shape)
    elif x.dtype.name not in PLAIN_TYPES:
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if call["to"] == ir.DataType.FLOAT8E8M0:
        return onnx.numpy_helper.to_float8e8m0(x, bool(call["saturate"]), call["round_mode"]).astype(dtype)
    if dtype.name.startswith("float8") and call["saturate"]:
        return onnx.numpy_helper.saturate_cast(x, dtype)
    return x.astype(dtype, copy=False)


def _text(number: Any) -> str:
    text = str(int(number) if isinstance(number, np.bool_) else number)
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text.removesuffix(".0"))


def _bit_cast(call: Call, x: np.ndarray) -> np.ndarray:
    dtype = element_type(call["to"])
    fits = not (dtype.hasobject or x.dtype.hasobject) and dtype.itemsize == x.dtype.itemsize
    call.require(int(fits), "the two types differ in width")
    return x.view(np.uint8) != 0 if dtype.kind == "b" else x.view(dtype)


@composes("CastLike")
def _cast_like(g: Writer, call: Call, x: Wire, like: Wire) -> Wire:
    options = {name: call[name] for name in ("saturate", "round_mode")}
    return g.Cast(x, to=ir.DataType.from_numpy(like.dtype).value, version=call.version, **options)


def _cast_sizes(call: Call, x: Fact) -> Any:
    if x.sizes is None or call["to"] != ir.DataType.BOOL:
        return x.sizes
    return np.frompyfunc(lambda size: 1 - sizes.equal(size, 0), 1, 1)(x.sizes)


define("Cast", _cast, broadcast_shapes, _cast_sizes, is_pointwise=True)
define("BitCast", _bit_cast, broadcast_shapes)
