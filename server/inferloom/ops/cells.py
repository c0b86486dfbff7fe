"""Arm NN's LSTM layers, as compositions. An option is on when its weights are given."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.domain import declare

_GATES = ("input", "forget", "cell", "output")
_SLOTS = [
    *("input", "output_state", "cell_state"),
    *(f"{source}_to_{gate}" + "?" * (gate == "input") for source in ("input", "recurrent") for gate in _GATES),
    *(f"{gate}_bias" + "?" * (gate == "input") for gate in _GATES),
    *(f"cell_to_{gate}?" for gate in ("input", "forget", "output")),
    *("projection?", "projection_bias?"),
    *(f"{gate}_norm?" for gate in _GATES),
]
_OPTIONS = {"activation": "Tanh", "cell_clip": 0.0, "projection_clip": 0.0, "epsilon": 1e-8}
_SCALES = {"scales": OpSchema.AttrType.FLOATS, "zero_points": OpSchema.AttrType.INTS}
_ACTIVATIONS: dict[str, Callable[[Writer, Wire], Wire]] = {
    "None": lambda g, x: x,
    "Relu": lambda g, x: g.Relu(x),
    "Relu6": lambda g, x: g.Clip(x, 0.0, 6.0),
    "Sigmoid": lambda g, x: g.Sigmoid(x),
    "Tanh": lambda g, x: g.Tanh(x),
}


class _Cell:
    def __init__(self, g: Writer, call: Call, inputs: tuple[Wire | None, ...]) -> None:
        self._g, self._call = g, call
        pairs = zip(_SLOTS, inputs, strict=False)
        self._given = given = {slot.rstrip("?"): wire for slot, wire in pairs if wire is not None}
        call.require(
            int(call["activation"] in _ACTIVATIONS), f"its activation must be one of {', '.join(_ACTIVATIONS)}"
        )
        parts = {name in given for name in ("input_to_input", "recurrent_to_input", "input_bias")}
        call.require(int(len(parts) == 1), "it has only some of the input gate's weights")
        self._gates = _GATES if True in parts else _GATES[1:]
        # All the gates take one product for the input and one for the state.
        self._weights = {
            source: g.Concat(*(given[f"{source}_to_{gate}"] for gate in self._gates), axis=0).transposed(1, 0)
            for source in ("input", "recurrent")
        }

    def driven(self, x: Wire) -> Wire:
        return self._g.MatMul(x, self._weights["input"])

    def step(self, output: Wire, cell: Wire, driven: Wire) -> list[Wire]:
        g, given, activation = self._g, self._given, _ACTIVATIONS[self._call["activation"]]
        total, count = driven + g.MatMul(output, self._weights["recurrent"]), len(self._gates)
        sums = dict(zip(self._gates, g.Split(total, axis=-1, num_outputs=count, outputs=count), strict=True))

        def gate(name: str, seen: Wire) -> Wire:
            x, bias = sums[name], given[f"{name}_bias"]
            x = x + seen * given[f"cell_to_{name}"] if f"cell_to_{name}" in given else x
            if f"{name}_norm" in given:
                return g.LayerNormalization(x, given[f"{name}_norm"], bias, epsilon=self._call["epsilon"])
            return x + bias

        kept = g.Sigmoid(gate("forget", cell))
        admitted = g.Sigmoid(gate("input", cell)) if "input" in sums else 1.0 - kept
        cell = self._clipped(kept * cell + admitted * activation(g, gate("cell", cell)), "cell_clip")
        output = g.Sigmoid(gate("output", cell)) * activation(g, cell)
        if "projection" in given:
            output = g.Gemm(output, given["projection"], given.get("projection_bias"), transB=1)
            output = self._clipped(output, "projection_clip")
        return [output, cell]

    def _clipped(self, x: Wire, limit: str) -> Wire:
        return self._g.Clip(x, -self._call[limit], self._call[limit]) if self._call[limit] > 0 else x


_STEP = "One step of an LSTM, with optional coupled gates, peepholes, projection and layer normalisation."
_SEQUENCE = "Lstm over [batch, time, features], or over [time, batch, features] with time_major."
_QUANTISED = """Lstm on integers: dequantises each input by its entry in scales and zero_points, runs the same cell, and
quantises the new states as the old ones were. It is not bit-exact with Arm NN's integer arithmetic."""
_STATES = "new_output_state new_cell_state?"


@composes(declare("Lstm", _STEP, " ".join(_SLOTS), _STATES, **_OPTIONS))
def _lstm(g: Writer, call: Call, *inputs: Any) -> list[Wire]:
    cell = _Cell(g, call, inputs)
    return cell.step(inputs[1], inputs[2], cell.driven(inputs[0]))


@composes(
    declare(
        "UnidirectionalSequenceLstm",
        _SEQUENCE,
        " ".join(_SLOTS),
        "outputs new_output_state? new_cell_state?",
        time_major=0,
        **_OPTIONS,
    )
)
def _sequence(g: Writer, call: Call, *inputs: Any) -> list[Wire]:
    cell, time = _Cell(g, call, inputs), [0 if call["time_major"] else 1]

    def body(*given: Wire) -> list[Wire]:
        output, state = cell.step(*given)
        return [output, state, output]

    scanning = {"num_scan_inputs": 1, "scan_input_axes": time, "scan_output_axes": time}
    *states, outputs = g.Scan(*inputs[1:3], cell.driven(inputs[0]), body=g.subgraph(3, body), outputs=3, **scanning)
    return [outputs, *states]


@composes(
    declare("QLstm", _QUANTISED, " ".join(_SLOTS), _STATES, **_OPTIONS, **_SCALES),
    declare(
        "QuantizedLstm",
        "QLstm with no optional weights.",
        " ".join(_SLOTS[:15]).replace("?", ""),
        _STATES,
        **_OPTIONS,
        **_SCALES,
    ),
)
def _quantised(g: Writer, call: Call, *inputs: Any) -> list[Wire]:
    scales, zeros = call["scales"], [float(zero) for zero in call["zero_points"]]
    call.require(
        int(len(scales) == len(zeros) == len(inputs)),
        "it needs a scale and a zero point for each of {} inputs",
        len(inputs),
    )
    real = [
        wire and (wire.to(np.float32) - zero) * scale for wire, scale, zero in zip(inputs, scales, zeros, strict=True)
    ]
    results = []
    for slot, state in enumerate(_lstm(g, call, *real), 1):
        limits = np.iinfo(inputs[slot].dtype)
        steps = g.Round(state / scales[slot]) + zeros[slot]
        results.append(g.Clip(steps, float(limits.min), float(limits.max)).to(inputs[slot].dtype))
    return results
