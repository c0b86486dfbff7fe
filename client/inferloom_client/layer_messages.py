"""Layers, steps and the settings of a load, to and from their protobuf messages."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from inferloom_client import codec
from inferloom_client.layers import LayerRecord, Shape, SlotRecord
from inferloom_client.steps import Step, Timing
from inferloom_client.v1 import inference_pb2
from inferloom_client.v1 import network_pb2 as messages

_CORNERS = ("min", "opt", "max")


def linear(name: str, array: np.ndarray) -> codec.Tensor:
    return codec.Tensor(codec.describe_array(name, array.dtype, array.shape, "LINEAR", None), array)


def write_layer(record: LayerRecord) -> messages.Layer:
    def slots(records: Iterable[SlotRecord]) -> list[messages.Slot]:
        return [messages.Slot(name=each.name, tensor=each.tensor, constant=each.is_constant) for each in records]

    return messages.Layer(
        name=record.name,
        guid=record.guid,
        op=record.op,
        domain=record.domain,
        parameters=[_write_parameter(name, value) for name, value in record.parameters.items()],
        input_slots=slots(record.inputs),
        output_slots=slots(record.outputs),
        captures=record.captures,
        backend=record.backend or "",
        declared_output=record.is_declared_output,
    )


def read_layer(message: messages.Layer) -> LayerRecord:
    def slots(sent: Iterable[messages.Slot]) -> tuple[SlotRecord, ...]:
        return tuple(SlotRecord(each.name, each.tensor, each.constant) for each in sent)

    return LayerRecord(
        message.name,
        message.guid,
        message.op,
        message.domain,
        {each.name: _read_parameter(each) for each in message.parameters},
        slots(message.input_slots),
        slots(message.output_slots),
        tuple(message.captures),
        message.backend or None,
        message.declared_output,
    )


def write_step(step: Step) -> messages.Step:
    return messages.Step(**asdict(step))


def read_step(message: messages.Step) -> Step:
    return Step(message.backend, tuple(message.layers), message.kernel, message.reason)


def write_timing(timing: Timing) -> messages.Timing:
    return messages.Timing(**asdict(timing))


def read_timing(message: messages.Timing) -> Timing:
    return Timing(read_step(message.step), message.seconds, message.operations, message.bytes_moved)


def write_shapes(shapes: Iterable[Shape | None]) -> list[messages.OptionalShape]:
    return [messages.OptionalShape(shape=None if each is None else inference_pb2.Shape(sizes=each)) for each in shapes]


def read_shapes(sent: Iterable[messages.OptionalShape]) -> list[Shape | None]:
    return [tuple(each.shape.sizes) if each.HasField("shape") else None for each in sent]


def write_settings(
    hints: Mapping[str, str] | None,
    pins: Mapping[str, str] | None,
    disabled_rules: Sequence[str],
    profiles: Mapping[str, Mapping[str, Any]] | None,
    weights: str | None,
) -> inference_pb2.LoadSettings:
    """Raises TypeError or ValueError for an argument that has not the form which `inferloom.load` takes."""

    def placements(given: Mapping[str, str] | None) -> list[inference_pb2.LayerPlacement]:
        return [inference_pb2.LayerPlacement(pattern=key, backend=value) for key, value in dict(given or {}).items()]

    def profile(name: str, given: Mapping[str, Any]) -> inference_pb2.ShapeProfile:
        try:
            ranges = {
                input: dict(each) if isinstance(each, Mapping) else dict(zip(_CORNERS, each, strict=True))
                for input, each in dict(given).items()
            }
            return inference_pb2.ShapeProfile(inputs={key: inference_pb2.ShapeRange(**ranges[key]) for key in ranges})
        except (TypeError, ValueError):
            raise ValueError(f"profile {name!r} is {given!r}; expected min, opt and max shapes by input") from None

    if isinstance(weights, os.PathLike):
        raise TypeError("a checkpoint is not uploaded; give `weights` as a str, which is a path on the server")
    return inference_pb2.LoadSettings(
        hints=placements(hints),
        pins=placements(pins),
        disabled_rules=[disabled_rules] if isinstance(disabled_rules, str) else disabled_rules,
        profiles={name: profile(name, given) for name, given in dict(profiles or {}).items()},
        weights=weights or "",
    )


def read_settings(message: inference_pb2.LoadSettings) -> dict[str, Any]:
    """Those that are set, as a model's TOML file would have them."""
    table = {
        "hints": {each.pattern: each.backend for each in message.hints},
        "pins": {each.pattern: each.backend for each in message.pins},
        "disabled_rules": list(message.disabled_rules),
        "profiles": {
            name: {input: {key: list(getattr(each, key)) for key in _CORNERS} for input, each in profile.inputs.items()}
            for name, profile in sorted(message.profiles.items())
        },
        "weights": message.weights,
    }
    return {key: value for key, value in table.items() if value}


def _write_parameter(name: str, value: Any) -> messages.Parameter:
    if isinstance(value, np.ndarray):
        return messages.Parameter.FromString(
            codec.serialize(messages.Parameter(name=name), "tensor", [linear("value", value)])
        )
    items = value if isinstance(value, list) else [value]
    field = {int: "integers", float: "floats", str: "strings"}[type(items[0]) if items else int]
    return messages.Parameter(name=name, is_list=isinstance(value, list), **{field: items})  # type: ignore[arg-type]


def _read_parameter(message: messages.Parameter) -> Any:
    if message.HasField("tensor"):
        (tensor,) = codec.read_tensors([message.tensor], [message.tensor.data]).values()
        return tensor.array
    items = [*message.integers, *message.floats, *message.strings]
    return items if message.is_list else items[0]
