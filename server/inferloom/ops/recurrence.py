"""RNN, GRU and LSTM. The activations take `numpy` or the loop description's stand-in for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Shape, Size
from inferloom.ops.base import INTERNAL, Call, Tensor, define

BAD_LENGTH = "a sequence length of {} is out of range for {} steps"

# An LSTM whose R holds integers of at most 255, with a scale for each of its rows as a ninth input. It has no W: its
# first input is already the share of the gates, as [step, batch, directions * gates * hidden].
INTEGER_LSTM = f"{INTERNAL}.IntegerLSTM"

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, INTEGER_LSTM: 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_USUAL[INTEGER_LSTM] = _USUAL["LSTM"]
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda numpy, x: numpy.maximum(x, 0), ()),
    "tanh": (lambda numpy, x: numpy.tanh(x), ()),
    "sigmoid": (lambda numpy, x: numpy.tanh(x * 0.5) * 0.5 + 0.5, ()),
    "affine": (lambda numpy, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (lambda numpy, x, alpha: numpy.where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda numpy, x, alpha: numpy.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda numpy, x, alpha, beta: numpy.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda numpy, x, alpha, beta: numpy.minimum(numpy.maximum(x * alpha + beta, 0), 1), (0.2, 0.5)),
    "elu": (lambda numpy, x, alpha: numpy.where(x < 0, numpy.expm1(x) * alpha, x), (1.0,)),
    "softsign": (lambda numpy, x: x / (1 + abs(x)), ()),
    "softplus": (lambda numpy, x: numpy.maximum(x, 0) + numpy.log1p(numpy.exp(-abs(x))), ()),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]
    clip: float | None

    def __call__(self, numpy: Any, x: Any) -> Any:
        x = x if self.clip is None else numpy.minimum(numpy.maximum(x, -self.clip), self.clip)
        return _ACTIVATIONS[self.name][0](numpy, x, *self.parameters)


class Recurrence(NamedTuple):
    steps: Size
    batch: Size
    hidden: Size
    gates: int
    # For each direction: whether it runs backwards, and its activations.
    backwards: list[bool]
    activations: list[list[Activation]]


def _activations(call: Call, directions: int) -> list[list[Activation]]:
    each = len(_USUAL[call.name])
    names = [name.lower() for name in call["activations"] or _USUAL[call.name] * directions]
    call.require(
        int(len(names) >= each * directions and set(names) <= _ACTIVATIONS.keys()), "its activations are not ONNX's"
    )
    given = [iter(call[name] or []) for name in ("activation_alpha", "activation_beta")]
    found = [
        # The state of an LSTM is not clipped on its way to the output.
        Activation(name, tuple(map(next, given, _ACTIVATIONS[name][1])), call["clip"] if number % each < 2 else None)
        for number, name in enumerate(names)
    ]
    return [found[direction * each : (direction + 1) * each] for direction in range(directions)]


def recurrence(call: Call, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor) -> Recurrence:
    call.require(int(call["direction"] in _DIRECTIONS), "its direction is not one of ONNX's")
    call.require(int(len(x.shape) == len(r.shape) == 3), "shapes {} and {} must have three axes", x.shape, r.shape)
    backwards, gates, hidden = _DIRECTIONS[call["direction"]], _GATES[call.name], call.get("hidden_size", r.shape[2])
    steps, batch = x.shape[1::-1] if call["layout"] else x.shape[:2]
    count = len(backwards)
    state = (batch, count, hidden) if call["layout"] else (count, batch, hidden)
    expected = {
        "W": (count, gates * hidden, x.shape[2]),
        "R": (count, gates * hidden, hidden),
        "B": (count, 2 * gates * hidden),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (count, 3 * hidden),
        "scale of R": (count, gates * hidden),
    }
    if call.name == INTEGER_LSTM:
        call.same(x.shape[2:], (count * gates * hidden,), "its W gives the shape {}, which does not fit R", x.shape)
    for (name, shape), given in zip(expected.items(), (w, r, *optional), strict=False):
        if given is not None:
            call.same(given.shape, shape, f"its {name} has shape {{}}; expected {{}}", given.shape, shape)
    return Recurrence(steps, batch, hidden, gates, backwards, _activations(call, count))


def _shapes(call: Call, *inputs: Tensor) -> list[Shape]:
    steps, batch, hidden, _, backwards, _ = recurrence(call, *inputs)
    state: Shape = (batch, len(backwards), hidden) if call["layout"] else (len(backwards), batch, hidden)
    history = (batch, steps, *state[1:]) if call["layout"] else (steps, *state)
    return [history, state, state][: call.output_count]


def _step(call: Call, functions: list[Activation], given: Any, r: Any, bias: Any, h: Any, c: Any, peep: Any) -> Any:
    """The next hidden and cell state. `given` is the input's share of the gates, and `bias` is that of `r`."""
    if call.name == "RNN":
        return functions[0](np, given + h @ r.T + bias), c
    if call.name == "GRU":
        given, back = np.split(given, 3, 1), np.split(h @ r.T + bias, 3, 1)
        update, reset = (functions[0](np, given[gate] + back[gate]) for gate in (0, 1))
        carried = reset * back[2]
        if not call["linear_before_reset"]:
            carried = (reset * h) @ np.split(r, 3)[2].T + np.split(bias, 3)[2]
        return (1 - update) * functions[1](np, given[2] + carried) + update * h, c
    enter, show, forget, candidate = np.split(given + h @ r.T + bias, 4, 1)
    enter = functions[0](np, enter + peep[0] * c)
    forget = 1 - enter if call["input_forget"] else functions[0](np, forget + peep[2] * c)
    c = forget * c + enter * functions[1](np, candidate)
    return functions[0](np, show + peep[1] * c) * functions[2](np, c), c


def _run(call: Call, *inputs: Any) -> list[np.ndarray]:
    """A sequence of no steps ends in a state of zeros."""
    form: Any = recurrence(call, *inputs)
    x: Any
    w: Any
    r: Any
    x, w, r, bias, lengths, *states, peep, scales = (
        each if each is None else each.astype(np.float64) for each in (*inputs, *[None] * 6)[:9]
    )
    r = r if scales is None else r * scales[..., None]
    if call["layout"]:
        x, *states = (each if each is None else each.swapaxes(0, 1) for each in (x, *states))
    count, rows = len(form.backwards), np.arange(form.batch)
    lengths = np.full(form.batch, form.steps) if lengths is None else lengths.astype(np.int64)
    for length in lengths.tolist():
        call.require(int(0 <= length <= form.steps), BAD_LENGTH, length, form.steps)
    h, c = (np.zeros((count, form.batch, form.hidden)) if each is None else each for each in states)
    h[:, lengths == 0] = c[:, lengths == 0] = 0
    bias = np.zeros((count, 2 * form.gates * form.hidden)) if bias is None else bias
    peep = np.zeros((count, 3, 1)) if peep is None else peep.reshape(count, 3, -1)
    y = np.zeros((form.steps, count, form.batch, form.hidden))
    for side, is_backwards in enumerate(form.backwards):
        own, recurrent = np.split(bias[side], 2)
        given = (np.split(x, count, 2)[side] if w is None else x @ w[side].T) + own
        for step in range(form.steps):
            live = rows[step < lengths]
            time = lengths[live] - 1 - step if is_backwards else step
            before = (given[time, live], r[side], recurrent, h[side, live], c[side, live], peep[side])
            h[side, live], c[side, live] = _step(call, form.activations[side], *before)
            y[time, side, live] = h[side, live]
    results = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)] if call["layout"] else [y, h, c]
    return [each.astype(inputs[0].dtype) for each in results[: call.output_count]]


def _integer_results(call: Call, *inputs: Fact | None) -> list[Fact]:
    """It has no schema to check its inputs."""
    types = ("float32", None, "int16", "float32", "int32", *["float32"] * 4)
    fits = len(inputs) == len(types) and all(inputs[slot] for slot in (0, 2, 8))
    fits = fits and all(not each or str(each.dtype) == name for each, name in zip(inputs, types, strict=True))
    call.require(int(fits and not call["layout"]), "its real numbers must be float32, and its sequence lengths int32")
    return [Fact(np.dtype(np.float32)) for _ in range(call.output_count)]


for _name in ("RNN", "GRU", "LSTM"):
    define(_name, _run, _shapes)
define(INTEGER_LSTM, _run, _shapes, facts=_integer_results)
