"""What is registered, as the records that a client also gets."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from onnx.defs import OpSchema

from inferloom.backends.base import BACKENDS
from inferloom.backends.lowering.base import LOWERINGS, Kind
from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.ops import catalogue
from inferloom.ops.base import INTERNAL, OPERATORS
from inferloom.ops.stand_ins import STAND_INS, is_stand_in
from inferloom.plugins.staging import ORIGINS, Origin
from inferloom.registry import Table
from inferloom.runtime.options import survey_backends
from inferloom.runtime.prototypes import PROTOTYPES
from inferloom_client.descriptors import FORMATS
from inferloom_client.registry import BackendInfo, KernelInfo, PrototypeInfo, RegistryEntry, StandInInfo

# Generated kernels follow any strides. A tensor in a format with vectors or padding is converted on its way in or out.
_STRIDED = ("LINEAR", "HWC", "DHWC")


def entry(table: Table[Any], name: str) -> RegistryEntry:
    """A built-in is described by the start of its docstring, or of its file's."""
    if (origin := ORIGINS.get((table.kind, name))) is None:
        thing = table[name][-1] if isinstance(table[name], tuple) else table[name]
        home = sys.modules[thing.__module__]
        doc = thing.__doc__ if inspect.isfunction(thing) and thing.__doc__ else home.__doc__
        origin = Origin(inspect.cleandoc(doc or "").partition("\n\n")[0], "")
    return RegistryEntry(name, *origin)


def entries(table: Table[Any]) -> list[RegistryEntry]:
    return [entry(table, name) for name in table]


def kernels(backend: str | None, format: str | None) -> list[KernelInfo]:
    if backend is not None and backend not in BACKENDS:
        raise NotFoundError(f"no back end is named {backend!r}; expected one of {', '.join(BACKENDS)}")
    if format is not None and format not in FORMATS:
        raise InvalidArgumentError(f"no format is named {format!r}; expected one of {', '.join(FORMATS)}")
    found = (each for each in _kernels() if backend in (None, each.backend) and format in (None, *each.formats))
    return sorted(found, key=lambda each: (each.operator, each.backend))


def activations() -> list[RegistryEntry]:
    """The pointwise operators that turn one floating-point tensor into another of its type."""
    found = []
    for name in sorted(name for name, lowering in LOWERINGS.items() if lowering.kind is Kind.POINTWISE):
        schema = None if name.startswith(INTERNAL) else catalogue.find_operator(name).schema
        if schema is None or schema.min_input != 1 or schema.inputs[0].type_str != schema.outputs[0].type_str:
            continue
        is_single = schema.inputs[0].option == OpSchema.FormalParameterOption.Single
        if is_single and "tensor(float)" in schema.type_constraints[0].allowed_type_strs:
            origin = ORIGINS.get((OPERATORS.kind, name)) or Origin(inspect.cleandoc(schema.doc or ""), "")
            found.append(RegistryEntry(name, *origin))
    return found


def prototypes() -> list[PrototypeInfo]:
    return [
        PrototypeInfo(name, *ORIGINS[PROTOTYPES.kind, name], each.has_loops, each.has_cuda_source, bool(each.validator))
        for name, each in PROTOTYPES.items()
    ]


def stand_ins() -> list[StandInInfo]:
    built_in = Origin("Stands for any layer that a fusing rule is to replace.", "")
    return [
        StandInInfo(name, *ORIGINS.get((STAND_INS.kind, name), built_in), *(counts or (-1, -1)))
        for name, counts in STAND_INS.items()
        if is_stand_in(name)
    ]


def backends() -> list[BackendInfo]:
    found = ((entry(BACKENDS, report.name), report) for report in survey_backends())
    return [BackendInfo(each.name, each.description, each.plugin, it.available, it.detail) for each, it in found]


def check_name(name: str, known: Iterable[str], kind: str) -> None:
    if name not in known:
        raise NotFoundError(f"no {kind} is named {name!r}; expected one of {', '.join(known) or 'none'}")


def _kernels() -> Iterator[KernelInfo]:
    yield from (KernelInfo(name, "reference", ("LINEAR",)) for name, each in OPERATORS.items() if not each.refusal)
    for name, lowering in LOWERINGS.items():
        formats = ("LINEAR",) if name in PROTOTYPES and PROTOTYPES[name].has_cuda_source else _STRIDED
        yield from (KernelInfo(name, backend, formats) for backend in ("cuda", "cpu")[: 2 - lowering.needs_cuda])
