"""Sequences and optionals. While a graph runs, a sequence is a `Tensors` and an optional is its content or None."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import Contents, Fact
from inferloom.ops.base import Call, DependsOnDataError, define
from inferloom.ops.composing import Wire, Writer, composes


class Tensors(list[np.ndarray]):
    """Never changed once made."""

    def __init__(self, arrays: Iterable[np.ndarray], nbytes: int | None = None) -> None:
        super().__init__(arrays)
        self.nbytes = sum(array.nbytes for array in self) if nbytes is None else nbytes


def _define(name: str, compute: Callable[..., Any], facts: Callable[..., Fact]) -> None:
    def no_shapes(call: Call, *inputs: Any) -> Any:
        raise DependsOnDataError("sequences and optionals are not compiled")

    define(name, compute, no_shapes, facts=lambda *arguments: [facts(*arguments)])


def _sequence_of(first: Fact, *others: Fact) -> Fact:
    element = first.merged(first)
    for other in others:
        element = element.merged(other)
    return Fact(contents=Contents("sequence", element))


def _element(container: Fact) -> Fact:
    return container.contents.element.merged(container.contents.element) if container.contents else Fact()


def _with_unknown(known: Fact, axis: int, call: Call, adds: bool = False) -> Fact:
    """`known`, with one axis of any length, which `adds` makes a new one."""
    if known.shape is None:
        return Fact(known.dtype)
    axis = call.axis(axis, len(known.shape) + adds)
    return Fact(known.dtype, (*known.shape[:axis], sizes.symbol(), *known.shape[axis + (not adds) :]))


def _position(call: Call, position: Any, length: int, last: int) -> int:
    index = last if position is None else int(position.item())
    call.require(int(-length <= index <= last and last >= 0), "there is no position {} among {} tensors", index, length)
    return index + length if index < 0 else index


def _insert(call: Call, sequence: Tensors, x: np.ndarray, position: Any = None) -> Tensors:
    index = _position(call, position, len(sequence), len(sequence))
    call.require(int(not sequence or sequence[0].dtype == x.dtype), "the tensors of a sequence must have one type")
    return Tensors([*sequence[:index], x, *sequence[index:]], sequence.nbytes + x.nbytes)


def _erase(call: Call, sequence: Tensors, position: Any = None) -> Tensors:
    index = _position(call, position, len(sequence), len(sequence) - 1)
    return Tensors([*sequence[:index], *sequence[index + 1 :]], sequence.nbytes - sequence[index].nbytes)


def _split(call: Call, x: np.ndarray, split: Any = None) -> Tensors:
    axis = call.axis(call["axis"], x.ndim)
    whole = x.shape[axis]
    if split is None and not call["keepdims"]:
        return Tensors(np.moveaxis(x, axis, 0)[index, ...] for index in range(whole))
    if split is None or split.ndim == 0:
        step = 1 if split is None else int(split)
        call.require(int(step > 0), "its parts would have {} elements", step)
        return Tensors(np.split(x, range(step, whole, step), axis) if whole else [])
    lengths = call.integers(split)
    fits = sum(lengths) == whole and min(lengths, default=0) >= 0
    call.require(int(fits), "{} elements cannot be split into parts of {}", whole, lengths)
    return Tensors(np.split(x, np.cumsum(lengths[:-1], dtype=np.int64), axis) if lengths else [])


def _split_facts(call: Call, x: Fact, split: Fact | None = None) -> Fact:
    if split is not None or x.shape is None:
        return _sequence_of(_with_unknown(x, call["axis"], call))
    axis = call.axis(call["axis"], len(x.shape))
    return _sequence_of(Fact(x.dtype, (*x.shape[:axis], *[1] * bool(call["keepdims"]), *x.shape[axis + 1 :])))


def _content(call: Call, optional: Any) -> Any:
    call.require(int(optional is not None), "the optional is empty")
    return optional


def _optional_facts(call: Call, content: Fact | None = None) -> Fact:
    return Fact(contents=Contents("optional", Fact() if content is None else content.merged(content), content is None))


_define(
    "SequenceEmpty",
    lambda call: Tensors([]),
    lambda call: Fact(contents=Contents("sequence", Fact(ir.DataType(call.get("dtype", 1)).numpy()), True)),
)
_define("SequenceConstruct", lambda call, *parts: Tensors(parts), lambda call, *parts: _sequence_of(*parts))
_define("SequenceInsert", _insert, lambda call, sequence, x, position=None: sequence.merged(_sequence_of(x)))
_define("SequenceErase", _erase, lambda call, sequence, position=None: sequence)
_define(
    "SequenceAt",
    lambda call, sequence, position: sequence[_position(call, position, len(sequence), len(sequence) - 1)],
    lambda call, sequence, position: _element(sequence),
)
_define(
    "SequenceLength",
    lambda call, sequence: np.array(len(sequence), np.int64),
    lambda call, sequence: Fact(np.dtype(np.int64), ()),
)
_define("SplitToSequence", _split, _split_facts)
_define(
    "ConcatFromSequence",
    lambda call, sequence: (np.stack if call["new_axis"] else np.concatenate)(sequence, call["axis"]),
    lambda call, sequence: _with_unknown(_element(sequence), call["axis"], call, bool(call["new_axis"])),
)
_define("Optional", lambda call, content=None: content, _optional_facts)
_define(
    "OptionalHasElement",
    lambda call, optional=None: np.array(optional is not None),
    lambda call, optional=None: Fact(np.dtype(bool), ()),
)
_define(
    "OptionalGetElement",
    _content,
    lambda call, given: (
        _element(given) if given.contents and given.contents.kind == "optional" else given.merged(given)
    ),
)


@composes("SequenceAt")
def _known_element(g: Writer, call: Call, sequence: Wire, position: Wire) -> Wire | None:
    """PyTorch writes `split`, `chunk` and `unbind` as a sequence that is taken apart at once. Those are slices."""
    index, maker = int(position.constant.item()), sequence.value.producer()
    if maker is None or maker.domain or maker.op_type != "SplitToSequence" or index < 0:
        return None
    splitting = Call(maker)
    x, *rest = g.wires(maker.inputs)
    split = rest[0] if rest else None
    axis = splitting.axis(splitting["axis"], x.rank)
    if not isinstance(whole := x.shape[axis], int):
        return None
    parts = _split(
        splitting, np.empty([whole if each == axis else 0 for each in range(x.rank)]), split and split.constant
    )
    if index >= len(parts):
        return None
    if parts[index].ndim < x.rank:
        return g.Squeeze(x.cut(axis, index, index + 1), [axis])
    start = sum(part.shape[axis] for part in parts[:index])
    return x.cut(axis, start, start + parts[index].shape[axis])
