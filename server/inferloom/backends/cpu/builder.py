"""A small typed builder of LLVM IR. Code that uses it reads like the loops it emits.

Values have Python's operators. A plain number takes the type of the value beside it, and a scalar beside a vector is
repeated across the lanes. Mutable state lives in variables, which LLVM turns into registers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Type(NamedTuple):
    # f: floating point, h: bfloat16, i: signed, u: unsigned, b: boolean, p: pointer.
    kind: str
    bits: int
    lanes: int = 1

    @functools.cache  # noqa: B019
    def __str__(self) -> str:
        floating = {16: "half", 32: "float", 64: "double"}.get(self.bits)
        name = {"f": floating, "h": "bfloat", "p": "ptr"}.get(self.kind, f"i{self.bits}")
        return f"<{self.lanes} x {name}>" if self.lanes > 1 else str(name)

    @functools.cache  # noqa: B019
    def by(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells it."""
        name = "p0" if self.kind == "p" else f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return f"v{self.lanes}{name}" if self.lanes > 1 else name


BOOL, BYTE, I32, I64, POINTER = Type("b", 1), Type("u", 8), Type("i", 32), Type("i", 64), Type("p", 64)
F32, F64, BFLOAT = Type("f", 32), Type("f", 64), Type("h", 16)


class Value:
    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type_: Type, name: str) -> None:
        self.function, self.type, self.name = function, type_, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is only known when the kernel runs")

    def _binary(self, other: Any, signed: str, unsigned: str, floating: str = "", flip: bool = False) -> Value:
        a, b = self.function.alike(*((other, self) if flip else (self, other)))
        operation = {"f": floating, "i": signed}.get(a.type.kind, unsigned)
        result = BOOL.by(a.type.lanes) if "cmp" in operation else a.type
        return self.function.emit(result, f"{operation} {a}, {b.name}")

    def __add__(self, other: Any) -> Value:
        return self if isinstance(other, int) and other == 0 else self._binary(other, "add", "add", "fadd")

    def __sub__(self, other: Any) -> Value:
        return self._binary(other, "sub", "sub", "fsub")

    def __rsub__(self, other: Any) -> Value:
        return self._binary(other, "sub", "sub", "fsub", flip=True)

    def __mul__(self, other: Any) -> Value:
        return self if isinstance(other, int) and other == 1 else self._binary(other, "mul", "mul", "fmul")

    def __truediv__(self, other: Any) -> Value:
        return self._binary(other, "sdiv", "udiv", "fdiv")

    def __rtruediv__(self, other: Any) -> Value:
        return self._binary(other, "sdiv", "udiv", "fdiv", flip=True)

    def __floordiv__(self, other: Any) -> Value:
        """For counts, which are never negative. So is `%`."""
        return self._binary(other, "udiv", "udiv")

    def __rfloordiv__(self, other: Any) -> Value:
        return self._binary(other, "udiv", "udiv", flip=True)

    def __mod__(self, other: Any) -> Value:
        return self._binary(other, "urem", "urem")

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __and__(self, other: Any) -> Value:
        return self._binary(other, "and", "and")

    def __or__(self, other: Any) -> Value:
        return self._binary(other, "or", "or")

    def __xor__(self, other: Any) -> Value:
        return self._binary(other, "xor", "xor")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Any) -> Value:
        return self._binary(other, "shl", "shl")

    def __rshift__(self, other: Any) -> Value:
        return self._binary(other, "ashr", "lshr")

    def __lt__(self, other: Any) -> Value:
        return self._binary(other, "icmp slt", "icmp ult", "fcmp olt")

    def __le__(self, other: Any) -> Value:
        return self._binary(other, "icmp sle", "icmp ule", "fcmp ole")

    def __gt__(self, other: Any) -> Value:
        return self._binary(other, "icmp sgt", "icmp ugt", "fcmp ogt")

    def __ge__(self, other: Any) -> Value:
        return self._binary(other, "icmp sge", "icmp uge", "fcmp oge")

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Any) -> Value:
        return self._binary(other, "icmp eq", "icmp eq", "fcmp oeq")

    def to(self, type_: Type) -> Value:
        """The same numbers in another type, with as many lanes as before."""
        source, target = self.type, type_.by(self.type.lanes)
        if target.kind == "b":
            return self if source.kind == "b" else ~self.equals(0)
        if source.kind == "f" and target.kind in "iu":
            # Out of range the result is arbitrary, but it must still be one number.
            how = "fptosi" if target.kind == "i" else "fptoui"
            return self.function.emit(target, f"freeze {self._cast(how, target)}")
        if source.kind != "f" and target.kind == "f":
            return self._cast("sitofp" if source.kind == "i" else "uitofp", target)
        if source.bits == target.bits:
            return Value(self.function, target, self.name)
        if source.bits > target.bits:
            return self._cast("fptrunc" if source.kind == "f" else "trunc", target)
        return self._cast({"f": "fpext", "i": "sext"}.get(source.kind, "zext"), target)

    def viewed(self, type_: Type) -> Value:
        """The same bits as another type."""
        return self._cast("bitcast", type_.by(self.type.bits * self.type.lanes // type_.bits))

    def _cast(self, how: str, target: Type) -> Value:
        return self.function.emit(target, f"{how} {self} to {target}")

    def splat(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        wide = self.type.by(lanes)
        first = self.function.emit(wide, f"insertelement {wide} poison, {self}, i32 0")
        return first.shuffled([0] * lanes)

    def shuffled(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of this vector, and from its length on, of `other`."""
        listed = ", ".join(f"i32 {pick}" for pick in picks)
        second = f"{self.type} poison" if other is None else other
        return self.function.emit(
            self.type.by(len(picks)), f"shufflevector {self}, {second}, <{len(picks)} x i32> <{listed}>"
        )

    def lane(self, index: Integer) -> Value:
        if self.type.lanes == 1:
            return self
        return self.function.emit(self.type.by(1), f"extractelement {self}, {self.function.value(index)}")

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self.function.emit(self.type, f"insertelement {self}, {scalar}, i32 {index}")

    def at(self, index: Integer, element: Type = I64) -> Value:
        """A pointer moved on by `index` elements. A vector of indices gives a vector of pointers."""
        if isinstance(index, int) and index == 0:
            return self
        offset = self.function.value(index)
        lanes = max(self.type.lanes, offset.type.lanes)
        return self.function.emit(POINTER.by(lanes), f"getelementptr {element.by(1)}, {self}, {offset}")

    def load(self, type_: Type = I64, mask: Value | None = None, unchanging: bool = False) -> Value:
        """Lanes outside `mask` are not read, and give 0. Any address will do: an input may lie in a message."""
        align = 1
        if mask is None and self.type.lanes == 1:
            return self.function.emit(
                type_, f"load {type_}, {self}, align {align}" + ", !invariant.load !{}" * unchanging
            )
        name = f"llvm.masked.{'load' if self.type.lanes == 1 else 'gather'}.{type_.suffix}.{self.type.suffix}"
        arguments = [self, self.function.value(align, I32), self._lanes(mask, type_), self.function.value(0, type_)]
        return self.function.call(name, type_, *arguments)

    def store(self, stored: Any, mask: Value | None = None) -> None:
        value = self.function.value(stored)
        align = value.type.bits // 8
        if mask is None and self.type.lanes == 1:
            self.function.do(f"store {value}, {self}, align {align}")
            return
        name = f"llvm.masked.{'store' if self.type.lanes == 1 else 'scatter'}.{value.type.suffix}.{self.type.suffix}"
        self.function.call(name, None, value, self, self.function.value(align, I32), self._lanes(mask, value.type))

    def _lanes(self, mask: Value | None, like: Type) -> Value:
        return self.function.value(True, BOOL.by(like.lanes)) if mask is None else mask.splat(like.lanes)

    def prefetch(self, level: int) -> None:
        """Start bringing a line into the cache of this level. Any address will do."""
        self.function.call("llvm.prefetch.p0", None, self, *(self.function.value(n, I32) for n in (0, 4 - level, 1)))

    def atomic_load(self, type_: Type = I64) -> Value:
        return self.function.emit(type_, f"load atomic {type_}, {self} seq_cst, align {type_.bits // 8}")

    def atomic(self, operation: str, operand: Any, type_: Type = I64) -> Value:
        """Apply `add`, `and`, `or` or `xchg` in memory, and give what was there before."""
        return self.function.emit(type_, f"atomicrmw {operation} {self}, {self.function.value(operand, type_)} seq_cst")

    def claim(self, value: Any) -> Value:
        """Store `value` if the word is 0, and say whether it was."""
        pair = self.function.emit(I64, f"cmpxchg {self}, i64 0, {self.function.value(value)} seq_cst seq_cst")
        return self.function.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


Integer: TypeAlias = int | Value


class Variable:
    def __init__(self, function: Function, start: Value) -> None:
        self._type, self._home = start.type, function.reserve(start.type)
        self.value = start

    @property
    def value(self) -> Value:
        return self._home.function.emit(self._type, f"load {self._type}, {self._home}")

    @value.setter
    def value(self, new: Any) -> None:
        function = self._home.function
        function.do(f"store {function.value(new, self._type).splat(self._type.lanes)}, {self._home}")


class Function:
    """Returns nothing. Instructions go to the end of it."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type], linkage: str) -> None:
        self.module, self.name = module, name
        self.parameters = [Value(self, type_, f"%p{number}") for number, type_ in enumerate(parameters)]
        self._head = [f"define {linkage} void @{name}({', '.join(map(str, self.parameters))}) nounwind {{"]
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self._head, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit(self, type_: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, type_, name)

    def reserve(self, type_: Type, count: int = 1) -> Value:
        """Room on the stack."""
        name = f"%v{next(self._numbers)}"
        self._head.append(f"{name} = alloca {type_}, i32 {count}")
        return Value(self, POINTER, name)

    def value(self, number: Any, type_: Type = I64) -> Value:
        """`number` as a constant, unless it is a value already. A list gives one number per lane."""
        if isinstance(number, Value):
            return number
        scalar = type_.by(1)
        if isinstance(number, list):
            listed = ", ".join(f"{scalar} {_literal(each, scalar)}" for each in number)
            return Value(self, scalar.by(len(number)), f"<{listed}>")
        literal = _literal(number, scalar)
        return Value(self, type_, f"splat ({scalar} {literal})" if type_.lanes > 1 else literal)

    def variable(self, start: Any, type_: Type = I64) -> Variable:
        return Variable(self, self.value(start, type_))

    def alike(self, *operands: Any) -> list[Value]:
        """The operands as values of one type."""
        if len(operands) == 2 and isinstance(a := operands[0], Value):
            if isinstance(b := operands[1], int):
                return [a, self.value(b, a.type)]
            if isinstance(b, Value) and a.type == b.type:
                return [a, b]
        types = [each.type for each in operands if isinstance(each, Value)] or [I64]
        type_ = types[0].by(max(each.lanes for each in types))
        values = [self.value(each, type_).splat(type_.lanes) for each in operands]
        assert all(each.type == type_ for each in values), types
        return values

    def select(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        lanes = max(a.type.lanes, condition.type.lanes)
        return self.emit(a.type.by(lanes), f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}")

    def minimum(self, a: Any, b: Any) -> Any:
        """Passes on a NaN in `a` only. So does `maximum`."""
        return self.select(b < a, b, a) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)

    def maximum(self, a: Any, b: Any) -> Any:
        return self.select(a < b, b, a) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        """One of LLVM's functions whose operands and result have one type."""
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Value:
        return self.intrinsic("fmuladd", a, b, c)

    def any(self, condition: Value) -> Value:
        if condition.type.lanes == 1:
            return condition
        return self.call(f"llvm.vector.reduce.or.{condition.type.suffix}", BOOL, condition)

    def call(self, callee: str | Function | Value, result: Type | None, *arguments: Any) -> Any:
        """A function of this module, one of LLVM's or of the C library by its name, or one by its address."""
        values = [self.value(argument) for argument in arguments]
        if isinstance(callee, str):
            types = ", ".join(str(each.type) for each in values)
            self.module.declarations[callee] = f"declare {result or 'void'} @{callee}({types}) nounwind"
        name = callee.name if isinstance(callee, Value) else f"@{callee if isinstance(callee, str) else callee.name}"
        instruction = f"call {result or 'void'} {name}({', '.join(map(str, values))})"
        return self.emit(result, instruction) if result else self.do(instruction)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self._lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def loop(self) -> Iterator[Loop]:
        top, after = self._label(), self._label()
        self._lines += [f"br label %{top}", f"{top}:"]
        yield Loop(self, after)
        self._lines += [f"br label %{top}", f"{after}:"]

    def range(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
        """For a `for` statement, whose body is emitted once."""
        counter = self.variable(start)
        with self.loop() as loop:
            loop.leave_unless((index := counter.value) < stop)
            yield index
            counter.value = index + step

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


class Loop(NamedTuple):
    function: Function
    after: str

    def leave_unless(self, condition: Value) -> None:
        rest = self.function._label()
        self.function._lines += [f"br {condition}, label %{rest}, label %{self.after}", f"{rest}:"]


class Module:
    def __init__(self, rounds_to_bfloat16: bool = False) -> None:
        self.rounds_to_bfloat16 = rounds_to_bfloat16
        self.declarations: dict[str, str] = {}
        self._functions: list[Function] = []

    def function(self, name: str, *parameters: Type, linkage: str = "") -> Function:
        self._functions.append(Function(self, name, parameters, linkage))
        return self._functions[-1]

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self._functions)])


def divide_up(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def _literal(number: Any, type_: Type) -> str:
    if type_ == I64 and type(number) is int and abs(number) < 2**63:
        return str(number)
    if type_.kind == "f":
        with np.errstate(over="ignore"):
            return f"0x{struct.pack('>d', float(np.dtype(f'f{type_.bits // 8}').type(number))).hex()}"
    if type_.kind == "b":
        return "true" if number else "false"
    half = 2 ** (type_.bits - 1)
    signed = (int(number) + half) % (2 * half) - half
    return f"inttoptr (i64 {signed} to ptr)" if type_.kind == "p" else str(signed)
