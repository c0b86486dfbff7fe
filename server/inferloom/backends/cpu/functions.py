"""The functions of the loop description, on scalars and vectors alike.

In float32 the common ones are polynomials, fitted for the least largest error, and are good to a few units in the last
place. The rest, and all of float64, call the C library lane by lane.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from inferloom.backends.cpu.builder import BFLOAT, BYTE, F32, F64, I32, Type, Value

# (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2.
_EXP = (0.499999935, 0.166665207, 0.0416683873, 0.00836870986, 0.00138146155)
# (2^r - 1) / r for |r| <= 1/2.
_EXP2 = (0.693146978, 0.240222421, 0.0555073374, 0.0096715128, 0.00132647276)
# sqrt(Q(t)) / (end - t) as a ratio, where Q is the upper tail of the normal distribution. Its two polynomials are
# computed abreast, which takes half the time of one long chain through an exponential.
_TAIL_OVER = (0.10878566, -0.0495316465, 0.00770183161, -0.000406913698)
_TAIL_UNDER = (
    *(1.0, -0.210217508, 0.13655602, -0.0116170316),
    *(0.00340017421, 0.00090189484, -0.000148724468, 4.27289751e-05),
)
_TAIL_END = 6.5
# erf(x) / x for |x| <= 1, and tanh(x) / x for |x| <= 0.6, in powers of x^2.
_ERF = (1.12837917, -0.376126271, 0.112836002, -0.0268544447, 0.00518953549, -0.000802084246, 7.88912313e-05)
_TANH = (1.0, -0.333332851, 0.133317295, -0.0537718475, 0.0207635884, -0.00586321965)
# tanh(x) / x as a ratio, in powers of x^2, up to where float32 makes it 1.
_TANH_OVER = (1.0, 0.134095564, 0.0035295249, 2.11715269e-05, 1.41466181e-08)
_TANH_UNDER = (1.0, 0.467428803, 0.0260059349, 0.000334127923, 8.09771109e-07)
_TANH_END = 8.75
# The series of sin(x) / x and of 2 atanh(x) / x, in powers of x^2.
_SIN = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(7))
_ATANH = tuple(2 / (2 * term + 1) for term in range(5))
_FARTHEST_WAVE = 2.0**20
# Adding this leaves a small float32's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# ln(2) in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def type_of(dtype: np.dtype) -> Type:
    """The type of a term's values."""
    return Type(dtype.kind, 1 if dtype.kind == "b" else 8 * dtype.itemsize)


def stored_type(dtype: np.dtype) -> Type:
    """The type that holds a buffer's elements, bit for bit."""
    return Type("u", 8 * dtype.itemsize) if dtype.name in ("bool", "float16", "bfloat16") else type_of(dtype)


def unpacked(bits: Value, dtype: np.dtype) -> Value:
    if dtype.name == "bfloat16":
        return (bits.to(I32) << 16).viewed(F32)
    return bits.viewed(Type("f", 16)).to(F32) if dtype.name == "float16" else bits.to(type_of(dtype))


def packed(x: Value, dtype: np.dtype) -> Value:
    """`x` converted to `dtype`, as it is stored."""
    if dtype.name == "bfloat16" and x.function.module.rounds_to_bfloat16:
        return x.to(F32).to(BFLOAT).viewed(stored_type(dtype))
    if dtype.name == "bfloat16":
        bits = x.to(F32).viewed(Type("u", 32))
        nearest = bits + 0x7FFF + ((bits >> 16) & 1)
        return (x.function.select(x.equals(x), nearest, bits | 0x400000) >> 16).to(stored_type(dtype))
    if dtype.name == "float16":
        return x.to(F32).to(Type("f", 16)).viewed(stored_type(dtype))
    return x.to(type_of(dtype)).to(BYTE if dtype.kind == "b" else type_of(dtype))


def across(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All the lanes of `x` combined into a scalar."""
    while (half := x.type.lanes // 2) > 1:
        x = combine(x.shuffled(range(half)), x.shuffled(range(half, 2 * half)))
    return combine(x.lane(0), x.lane(1)) if half else x


def exp_of_negative(x: Value) -> Value:
    """e^x for x <= 0. It gives 0 rather than the subnormal numbers that slow down whatever multiplies by them."""
    code, rounder = x.function, _ROUNDER + 127
    biased = code.multiply_add(x, 1 / math.log(2), rounder)
    rest = code.multiply_add(x, 1 / math.log(2), rounder - biased)
    return code.select(x < -69.0, 0.0, _polynomial(rest, (1.0, *_EXP2)) * (biased.viewed(I32) << 23).viewed(F32))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).viewed(F32)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.function.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.function.multiply_add(total, x, coefficient)
    return total


def _split_exp(x: Value, rounder: float = _ROUNDER) -> tuple[Value, Value]:
    """e^x as m * 2^n: gives m, and n plus the rounder."""
    code = x.function
    shifted = code.multiply_add(x, 1 / math.log(2), rounder)
    whole = shifted - rounder
    rest = code.multiply_add(whole, -_LN2_LOW, code.multiply_add(whole, -_LN2_HIGH, x))
    return _polynomial(rest, (1.0, 1.0, *_EXP)), shifted


def _exp(x: Value) -> Value:
    code = x.function
    x = code.minimum(code.maximum(x, -104.0), 89.0)
    near_one, shifted = _split_exp(x)
    # Scaling in two halves reaches both infinity and the subnormal numbers.
    exponent = shifted.viewed(I32) - int(np.float32(_ROUNDER).view(np.int32))
    half = exponent >> 1
    result = near_one * _power_of_two(half) * _power_of_two(exponent - half)
    return code.select(x <= -104.0, 0.0, result)


def _sigmoid(x: Value) -> Value:
    """Beside 1 a tiny exponential does not count, so one scaling is enough. Its largest power of two is infinity."""
    code = x.function
    if x.type.bits == 64:
        return 1.0 / (_library("exp", -x) + 1.0)
    near_one, biased = _split_exp(code.minimum(code.maximum(-x, -20.0), 89.0), _ROUNDER + 127)
    return 1.0 / code.multiply_add(near_one, (biased.viewed(I32) << 23).viewed(F32), 1.0)


def _tail(t: Value) -> Value:
    """The chance that a normal variable exceeds t, for t from 0 to the end, where it is 0."""
    root = _polynomial(t, _TAIL_OVER) * (_TAIL_END - t) / _polynomial(t, _TAIL_UNDER)
    return root * root


def _gelu(x: Value) -> Value:
    code = x.function
    if x.type.bits == 64:
        return x * 0.5 * _library("erfc", x * -math.sqrt(0.5))
    size = code.minimum(_absolute(x), _TAIL_END)
    return code.multiply_add(-size, _tail(size), code.maximum(x, 0.0))


def _erf(x: Value) -> Value:
    size = _absolute(x)
    far = x.function.intrinsic("copysign", 1.0 - 2.0 * _tail(x.function.minimum(size * math.sqrt(2), _TAIL_END)), x)
    return x.function.select(size < 1.0, x * _polynomial(x * x, _ERF), far)


def _tanh(x: Value) -> Value:
    size = _absolute(x)
    far = x.function.intrinsic("copysign", 1.0 - 2.0 / (_exp(size * 2.0) + 1.0), x)
    return x.function.select(size < 0.6, x * _polynomial(x * x, _TANH), far)


def _quick_tanh(x: Value) -> Value:
    """In under half the instructions, for twice the error. It may pass 1 in its last place."""
    x = x.function.minimum(x.function.maximum(x, -_TANH_END), _TANH_END)
    return x * _polynomial(x * x, _TANH_OVER) / _polynomial(x * x, _TANH_UNDER)


def _log(x: Value) -> Value:
    code = x.function
    is_tiny = x < 2.0**-126
    bits = code.select(is_tiny, x * 2.0**24, x).viewed(I32)
    # x = m * 2^exponent with m between the square roots of 1/2 and 2, and ln m = 2 atanh((m - 1) / (m + 1)).
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    m = (bits - (exponent << 23)).viewed(F32)
    s = (m - 1.0) / (m + 1.0)
    whole = code.select(is_tiny, exponent - 24, exponent).to(F32)
    result = code.multiply_add(whole, _LN2_HIGH, code.multiply_add(whole, _LN2_LOW, s * _polynomial(s * s, _ATANH)))
    special = code.select(x < 0.0, math.nan, code.select(x.equals(0.0), -math.inf, x))
    return code.select((x > 0.0) & (x < math.inf), result, special)


def _log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, corrected for the rounding."""
    total = x + 1.0
    return x.function.select(total.equals(1.0) | x.equals(math.inf), x, _log(total) * (x / (total - 1.0)))


def _wave(name: str, x: Value) -> Value:
    """A sine or cosine, as the sine of the distance to its nearest zero."""
    code = x.function
    shifted = code.multiply_add(x, 1 / math.pi, 0.5) + _ROUNDER if name == "cos" else x * (1 / math.pi) + _ROUNDER
    turns = shifted - _ROUNDER - (0.5 if name == "cos" else 0.0)
    rest = code.multiply_add(turns.to(F64), -math.pi, x.to(F64)).to(F32)
    size = rest * _polynomial(rest * rest, _SIN)
    result = code.variable((size.viewed(I32) ^ (shifted.viewed(I32) << 31)).viewed(F32))
    is_far = _absolute(x) > _FARTHEST_WAVE
    with code.when(code.any(is_far)):
        result.value = code.select(is_far, _library(name, x), result.value)
    return result.value


def _library(name: str, *operands: Value) -> Value:
    code = operands[0].function
    operands = tuple(code.alike(*operands))
    result = operands[0]
    for lane in range(result.type.lanes):
        scalar = code.call(name + "f" * (result.type.bits == 32), result.type.by(1), *(x.lane(lane) for x in operands))
        result = result.with_lane(lane, scalar) if result.type.lanes > 1 else scalar
    return result


def _absolute(x: Value) -> Value:
    return x.function.intrinsic("fabs", x) if x.type.kind == "f" else x.function.select(x < 0, -x, x)


def _divide(a: Value, b: Value) -> Value:
    if a.type.kind == "f":
        return a / b
    # The processor traps on a divisor of 0, and on the lowest number divided by -1.
    code, quotient = (
        a.function,
        a / a.function.select(b <= 0 if a.type.kind == "u" else b.equals(0) | b.equals(-1), 1, b),
    )
    return quotient if a.type.kind == "u" else code.select(b.equals(-1), -a, quotient)


def _extreme(beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.function.select(beats(b, a) | ~b.equals(b), b, a)


def _transcendental(name: str, in_float32: Callable[..., Value] | None = None) -> Callable[..., Value]:
    return lambda x, *rest: in_float32(x) if in_float32 and x.type.bits == 32 else _library(name, x, *rest)


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.function.intrinsic(name, x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "negate": operator.neg,
    "absolute": _absolute,
    "minimum": _extreme(operator.lt),
    "maximum": _extreme(operator.gt),
    "less": operator.lt,
    "at_most": operator.le,
    "equal": Value.equals,
    "both": operator.and_,
    "shift_right": operator.rshift,
    "either": operator.or_,
    "where": lambda condition, a, b: condition.function.select(condition, a, b),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("ceil", "floor", "sqrt")},
    **{name: _transcendental(name) for name in ("atan", "expm1", "fmod", "pow")},
    **{name: _transcendental(name, functools.partial(_wave, name)) for name in ("cos", "sin")},
    "log": _transcendental("log", _log),
    "log1p": _transcendental("log1p", _log1p),
    "exp": _transcendental("exp", _exp),
    "erf": _transcendental("erf", _erf),
    "tanh": _transcendental("tanh", _tanh),
    "quick_tanh": _transcendental("tanh", _quick_tanh),
    "sigmoid": _sigmoid,
    "gelu": _gelu,
}
