"""Renders terms of the loop description as CUDA C, at one position or at a few neighbours along one axis.

A value is a C expression. One that differs between the neighbours is an array, written with the index `lane`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from inferloom.backends.cuda.kernels import Row
from inferloom.backends.lowering import terms
from inferloom.backends.lowering.binding import Address, Argument, Count
from inferloom.backends.lowering.scope import Scope
from inferloom.backends.lowering.stage import Arguments
from inferloom.backends.lowering.terms import Apply, Check, Constant, Load, Reduce, SizeOf, Term
from inferloom.graph import sizes
from inferloom.graph.sizes import Size

STORED_TYPES = {
    **{"bool": "Truth", "float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "word"},
    **{"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned_word"},
}
# Those of the namespace `term` in common.cuh.
FUNCTIONS = {
    *("add", "subtract", "multiply", "divide", "negate", "absolute", "minimum", "maximum", "less", "at_most", "equal"),
    *("both", "either", "where", "ceil", "cos", "erf", "exp", "expm1", "floor", "gelu", "log", "log1p", "pow"),
    *("atan", "fmod", "round", "shift_right", "sin", "sqrt", "tanh", "quick_tanh", "sigmoid"),
}
_KINDS = (Constant, SizeOf, terms.Position, terms.Accumulator, Load, Apply, terms.Convert, Reduce, Check)
_MOST_UNROLLED = 9


def unrendered(roots: Iterable[Term]) -> str | None:
    """Why these terms cannot be rendered, if they cannot."""
    for term in terms.walk(*roots):
        if not isinstance(term, _KINDS):
            return f"it has no rendering of {type(term).__name__}"
        if isinstance(term, Apply | Reduce) and term.function not in FUNCTIONS:
            return f"it has no rendering of the function {term.function}"
    return None


def value_type(dtype: np.dtype) -> str:
    return "bool" if dtype.kind == "b" else STORED_TYPES[terms.working_type(dtype).name]


def literal(value: float, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return f"static_cast<{value_type(dtype)}>({int(value) % 2**64}ull)"
    if math.isfinite(value):
        return f"({float(value).hex()}{'f' * (dtype.itemsize == 4)})"
    return f"{value_type(dtype)}(viewed<float>({int(np.float32(value).view(np.uint32))}u))"


def divides(count: int, size: Size) -> bool:
    return sizes.exact_quotient(size, count) is not None


def is_aligned(access: Load, count: int, axes: Iterable[int]) -> bool:
    """Whether, anywhere along `axes`, it is provably at a multiple of `count` elements."""

    def is_multiple(term: Term) -> bool:
        if isinstance(term, Apply) and term.function in ("add", "multiply"):
            return (all if term.function == "add" else any)(map(is_multiple, term.parts))
        return isinstance(term, SizeOf) and divides(count, term.size)

    steps = [access.offset, *(access.strides.get(axis, 0) for axis in axes)]
    return all(divides(count, step) for step in steps) and (access.shift is None or is_multiple(access.shift))


def lanes_along(axis: int, extent: Size, roots: Sequence[Term]) -> int:
    """How many neighbours along an axis a thread takes at once. They leave no tail."""
    adjacent = [each for each in terms.walk(*roots) if isinstance(each, Load) and each.strides.get(axis) == 1]
    most = max((8 if each.buffer.dtype.itemsize < 4 else 4 for each in adjacent), default=1)
    return next(lanes for lanes in (8, 4, 2, 1) if lanes <= most and divides(lanes, extent))


def kernel_row(units: Size, arguments: Arguments) -> list[Argument | Check]:
    return [Count(units), 0, *arguments.places]


def new_arguments() -> Arguments:
    return Arguments(len(Row))


class Body:
    """The statements of a function that has a `request`. The arguments that it uses are read once, at its start."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._read: dict[str, str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self._read.values(), *self._lines])

    def add(self, statement: str) -> None:
        self._lines.append(statement)

    def name(self) -> str:
        """For a variable that the next statement declares."""
        return f"v{len(self._lines)}"

    def let(self, type_: str, expression: str) -> str:
        self.add(f"const {type_} {(name := self.name())} = {expression};")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head} {{")
        yield
        self.add("}")

    def size(self, size: Size) -> str:
        if isinstance(size, int):
            return f"{size}ll" if 0 <= size < 2**63 else literal(size, terms.INDEX)
        return self.argument(size)

    def argument(self, argument: Size | Address | Check) -> str:
        place = self._arguments.place(argument)
        word = f"request.argument({place})"
        value = f"global<{STORED_TYPES[argument.buffer.dtype.name]}>({word})" if isinstance(argument, Address) else word
        self._read[f"a{place}"] = f"const auto a{place} = {value};"
        return f"a{place}"


class Place(Scope[str, str]):
    """Renders terms as statements of a `Body`."""

    def __init__(self, body: Body, team: int = 1) -> None:
        super().__init__()
        self.body = body
        # How many threads are here together. Each has its number in `member`.
        self.team = team
        self._lane_axis: int | None = None
        self._lanes = 1

    def at(self, position: Mapping[int, str], given: Mapping[Term, str] | None = None, lanes: int = 1) -> Place:
        """`lanes` run along the last axis of `position`, from a multiple of their number."""
        inner = super().at(position, given)
        if lanes > 1:
            inner._lane_axis, inner._lanes = list(position)[-1], lanes
        return inner

    def located(self, index: str, extents: Mapping[int, Size], lanes: int = 1) -> Place:
        """At the index-th run of `lanes` positions of some axes."""
        body, position = self.body, {}
        index = body.let("unsigned_word", f"{index} * {lanes}")
        for axis in reversed(list(extents)[1:]):
            # Nothing runs when an extent is 0, but the compiler must not see a division by it.
            extent = body.size(1 if extents[axis] == 0 else extents[axis])
            position[axis] = body.let("word", f"{index} % {extent}")
            index = body.let("unsigned_word", f"{index} / {extent}")
        return self.at({axis: position.get(axis, f"word({index})") for axis in extents}, lanes=lanes)

    def nest(self, extents: Mapping[int, Size], lanes: int, is_shared: bool) -> Iterator[Place]:
        """At every position of some axes, slowest first. If `is_shared`, at each by one member of the team."""
        body = self.body
        if is_shared and self.team > 1:
            count = sizes.floor_divide(sizes.product(extents.values()), lanes)
            with self._shared_out(count) as index:
                place = self.located(index, extents, lanes)
                place.team = 1
                yield place
            return
        with contextlib.ExitStack() as loops:
            position = {}
            for number, (axis, extent) in enumerate(extents.items(), 1):
                index = position[axis] = body.name()
                hint = "UNROLLED " if isinstance(extent, int) and extent <= _MOST_UNROLLED >> len(extents) - 1 else ""
                step = lanes if number == len(extents) else 1
                head = f"{hint}for (word {index} = 0; {index} < {body.size(extent)}; {index} += {step})"
                loops.enter_context(body.block(head))
            yield self.at(position, lanes=lanes)

    def _until(self, axis: int, stop: str, is_shared: bool) -> Iterator[Place]:
        index, (first, step) = self.body.name(), ("member", self.team) if is_shared else ("0", 1)
        with self.body.block(f"for (word {index} = {first}; {index} < {stop}; {index} += {step})"):
            place = self.at({axis: index})
            place.team = 1 if is_shared else self.team
            yield place

    @contextlib.contextmanager
    def _shared_out(self, count: Size) -> Iterator[str]:
        """A loop in which each member takes every so-manieth index. Unrolled, all its reads are in flight at once."""
        body, index = self.body, self.body.name()
        if not isinstance(count, int) or count > _MOST_UNROLLED * self.team:
            head = f"for (word {index} = member; {index} < {body.size(count)}; {index} += {self.team})"
        else:
            head = f"UNROLLED for (int turn = 0; turn < {count}; turn += {self.team}) "
            head += f"if (const word {index} = turn + member; {index} < {count})"
        with body.block(head):
            yield index

    def address(self, access: Load) -> str:
        """Of the element at this position, or of the first lane's. Its steps are added one by one, so that the
        compiler shares all but the last between neighbours."""
        steps = self.steps(access) + ([] if access.shift is None else [self.value(access.shift)])
        return " + ".join([self.body.argument(Address(access.buffer, access.offset)), *steps])

    def steps(self, access: Load) -> list[str]:
        """How many elements each axis has moved it by, with the axis that was entered last at the end."""
        axes = [axis for axis in self.position if axis in access.strides]
        return [f"{self.position[axis]} * {self.body.size(access.strides[axis])}" for axis in axes]

    def store(self, target: Load, term: Term) -> None:
        self.write(target, self.bits(term, target.buffer.dtype))

    def bits(self, term: Term, dtype: np.dtype) -> str:
        """The term as it is stored. A copy keeps every bit, such as those of a half-precision NaN."""
        if isinstance(term, Load) and term.buffer.dtype == dtype:
            return self._read(term)
        return f"narrow<{STORED_TYPES[dtype.name]}>({self.value(term)})"

    def write(self, target: Load, bits: str) -> None:
        stored = STORED_TYPES[target.buffer.dtype.name]
        guard = "" if target.guard is None else f"if ({self.value(target.guard)}) "
        if self._moves_whole(target):
            pack, name = f"Pack<{stored}, {self._lanes}>", self.body.name()
            self.body.add(f"{pack} {name}; {self._each(target)}{name}.at[lane] = {bits};")
            self.body.add(f"{guard}write(({pack}*)({self.address(target)}), {name});")
        else:
            self.body.add(f"{self._each(target)}{guard}write({self._lane_address(target)}, {bits});")

    def _each(self, term: Term) -> str:
        return f"EACH_LANE({self._lanes}) " if self._lane_axis in term.axes else ""

    def _variable(self, term: Term, type_: str, expression: str) -> str:
        name, each = self.body.name(), self._each(term)
        if not each:
            self.body.add(f"{type_} {name} = {expression};")
            return name
        self.body.add(f"{type_} {name}[{self._lanes}]; {each}{name}[lane] = {expression};")
        return f"{name}[lane]"

    def _compute(self, term: Term) -> str:
        if isinstance(term, Constant):
            return literal(term.value, term.dtype)
        if isinstance(term, SizeOf):
            return self.body.size(term.size)
        if isinstance(term, terms.Position):
            start = self.position.get(term.axis, "0ll")
            return f"({start} + lane)" if term.axis == self._lane_axis else start
        if isinstance(term, Load):
            return f"widen({self._read(term)})"
        if isinstance(term, Reduce):
            return self._reduce(term)
        operands = [self.value(part) for part in term.parts]
        if isinstance(term, Check):
            report = ", ".join([self.body.argument(term), *operands[1:3]])
            self.body.add(f"{self._each(term)}if (!{operands[0]}) request.fail({report});")
            return operands[0]
        if isinstance(term, terms.Convert):
            expression = f"widen(narrow<{STORED_TYPES[term.target.name]}>({operands[0]}))"
        else:
            assert isinstance(term, Apply)
            expression = f"term::{term.function}({', '.join(operands)})"
        return self._variable(term, value_type(term.dtype), expression)

    def _moves_whole(self, access: Load) -> bool:
        if self._lane_axis is None or access.strides.get(self._lane_axis) != 1:
            return False
        is_uniform = not any(self._lane_axis in part.axes for part in access.parts)
        return is_uniform and is_aligned(access, self._lanes, self.position.keys() - {self._lane_axis})

    def _lane_address(self, access: Load) -> str:
        if self._lane_axis is None or self._lane_axis not in access.strides:
            return self.address(access)
        return f"{self.address(access)} + lane * {self.body.size(access.strides[self._lane_axis])}"

    def _read(self, access: Load) -> str:
        stored = STORED_TYPES[access.buffer.dtype.name]
        guard = "true" if access.guard is None else self.value(access.guard)
        read = "read" if access.buffer.constant is None else "read_constant"
        if self._moves_whole(access):
            pack = f"Pack<{stored}, {self._lanes}>"
            whole = self.body.let(pack, f"{guard} ? {read}(({pack}*)({self.address(access)})) : {pack}{{}}")
            return f"{whole}.at[lane]"
        return self._variable(access, stored, f"{guard} ? {read}({self._lane_address(access)}) : zero<{stored}>()")

    def _reduce(self, term: Reduce) -> str:
        extents, type_ = terms.merged(term.extents, [term.body]), value_type(term.dtype)
        self.hoist(term.body, term.extents)
        total, each = self._variable(term, type_, self.value(term.start)), self._each(term)
        lanes = lanes_along(*list(extents.items())[-1], [term.body]) if extents and not each else 1
        is_shared = self.team > 1 and can_be_shared(term)
        places = self.nest(extents, lanes, is_shared)
        if term.limit is not None:
            places, lanes = self._until(next(iter(term.extents)), self.value(term.limit), is_shared), 1
        for place in places:
            body = term.body
            if term.function == "add" and body.dtype.kind == "f" and getattr(body, "function", "") == "multiply":
                combined = f"term::multiply_add({place.value(body.parts[0])}, {place.value(body.parts[1])}, {total})"
            else:
                combined = f"term::{term.function}({total}, {place.value(body)})"
            self.body.add(f"{f'EACH_LANE({lanes}) ' if lanes > 1 else each}{total} = {combined};")
        if is_shared:
            combine = f"[]({type_} a, {type_} b) {{ return term::{term.function}(a, b); }}"
            self.body.add(f"{each}{total} = across<{self.team}>({total}, {combine});")
        return total


def can_be_shared(term: Reduce) -> bool:
    """Whether several threads may each take a part of it from its start."""
    return term.function in ("minimum", "maximum") or (term.function, term.start.value) in (("add", 0), ("multiply", 1))


class Methods:
    """A struct `Step` being written, through which a hand-written kernel reaches one launch's tensors and terms.

    Its `Position` holds a place along `extents`, which `locate` finds from an index.
    """

    def __init__(self, extents: Mapping[int, Size], arguments: Arguments, **members: object) -> None:
        self.arguments, self._axes = arguments, list(extents)
        self._lines = [f"struct Position {{ word at[{max(len(extents), 1)}]; }};"]
        for name, value in members.items():
            is_type = isinstance(value, str)
            self._lines.append(f"using {name} = {value};" if is_type else f"static constexpr int {name} = {value:d};")
        with self.method("Position", "locate", "word index", is_located=False) as place:
            found = place.located("index", extents).position
            place.body.add(f"return {{{{{', '.join(found.values())}}}}};")

    def __str__(self) -> str:
        return "\n".join(["struct Step {", *self._lines, "};"])

    @contextlib.contextmanager
    def method(self, result: str, name: str, *parameters: str, is_located: bool = True) -> Iterator[Place]:
        place = Place(Body(self.arguments))
        if is_located:
            parameters = ("const Position position", *parameters)
            place = place.at({axis: f"position.at[{number}]" for number, axis in enumerate(self._axes)})
        yield place
        signature = ", ".join(["const Request request", *parameters])
        self._lines.append(f"static DEVICE {result} {name}({signature}) {{\n{place.body}\n}}")
