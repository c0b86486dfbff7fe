"""The lowering of RNN, GRU and LSTM: one product for the inputs of all steps, and then a sweep through time.

A line of the sweep is one direction of one sequence.
"""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from inferloom.backends.lowering.base import Kind, Site, lowers
from inferloom.backends.lowering.contractions import multiplied
from inferloom.backends.lowering.launches import WIDEST_VECTOR, Product, Store
from inferloom.backends.lowering.terms import (
    AS_NUMPY,
    INDEX,
    INT32,
    Accumulator,
    Check,
    Constant,
    Load,
    Position,
    Reduce,
    SizeOf,
    Term,
    apply,
    load,
    where,
    working_type,
)
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes
from inferloom.ops.recurrence import BAD_LENGTH, INTEGER_LSTM, recurrence
from inferloom.ops.views import Cut

_SIDE, _ROW, _UNIT, _STEP, _SUMMED = range(5)
_BIAS, _LENGTHS, _FIRST_HIDDEN, _FIRST_CELL, _PEEPHOLES, _SCALES = range(3, 9)
_INT16, _LEAST_PEAK = np.dtype(np.int16), 1e-30
# Gates take as long as their products with the usual tanh.
_FUNCTIONS = SimpleNamespace(**vars(AS_NUMPY) | {"tanh": functools.partial(apply, "quick_tanh")})


@lowers(Kind.WHOLE, "RNN", "GRU", "LSTM", INTEGER_LSTM)
def _recurrent(site: Site) -> list[View]:
    return _Recurrence(site).lower()


class _Recurrence:
    def __init__(self, site: Site) -> None:
        self._site, self._form = site, recurrence(site.call, *site.inputs)
        steps, batch, hidden, gates, backwards, _ = self._form
        self._dtype, self._shape = working_type(site.dtype), (len(backwards), batch, hidden)
        self._stores: list[Store] = []

        self._length: Term = SizeOf(steps)
        self._is_live: Term | None = None
        if site.has(_LENGTHS):
            given = load(site.view(_LENGTHS), [_ROW]).to(INDEX)
            fits = Check((given >= 0) & (given <= self._length), site.call.label, BAD_LENGTH, given, self._length)
            self._length = where(fits, given, 0)
            self._is_live = Position(_STEP) < self._length
        is_backwards = Position(_SIDE) >= (backwards.index(True) if any(backwards) else 1)
        self._time = where(is_backwards, self._length - 1 - Position(_STEP), Position(_STEP))

        x, width = site.view(0), len(backwards) * gates * hidden
        if site.has(1):
            w = site.reshaped(site.view(1), (1, width, x.shape[2])).transposed((0, 2, 1))
            x = multiplied(site, x, w, self._dtype)
        inputs = x.split(2, len(backwards), gates * hidden).split(3, gates, hidden)
        self._inputs = inputs.transposed((1, 0, 2, 3, 4)) if site.call["layout"] else inputs
        self._weights = site.view(2) if site.view(2).is_unit(2) else site.arranged(site.view(2))
        # What the hidden state adds to each gate.
        self._gates: list[Term] = []

    def lower(self) -> list[View]:
        site, (sides, batch, hidden) = self._site, self._shape
        states = [self._start(_FIRST_HIDDEN), *([self._start(_FIRST_CELL)] if self._form.gates == 4 else [])]
        cell: Any = {1: self._plain, 3: self._gated, 4: self._long}[self._form.gates]
        cell(*states)
        # With the directions side by side, joining them needs no copy.
        order = (2, 0, 1, 3) if site.call["layout"] else (0, 2, 1, 3)
        history = View.dense(site.dtype, (self._form.steps, sides, batch, hidden), order)
        if self._is_live:
            site.store(history, Constant(0, site.dtype), "clear")
        self._stores.append(Store(self._now(history, [_SIDE, _ROW, _UNIT]), load(states[0]), {_UNIT: hidden}))
        site.sweep(
            site.call.name.rpartition(".")[2], {_SIDE: sides, _ROW: batch}, {_STEP: self._form.steps}, *self._stores
        )
        states = [each if each.dtype == site.dtype else site.copy(each, None, site.dtype) for each in states]
        if site.call["layout"]:
            return [history.transposed((2, 0, 1, 3)), *(each.transposed((1, 0, 2)) for each in states)]
        return [history, *states]

    def _plain(self, h: View) -> None:
        self._multiply(h, 1)
        self._set(h, self._activated(0, self._input(0) + self._gate(0)))

    def _gated(self, h: View) -> None:
        is_linear = self._site.call["linear_before_reset"]
        self._multiply(h, 3 if is_linear else 2)
        update, reset = (self._activated(0, self._input(gate) + self._gate(gate)) for gate in (0, 1))
        if not is_linear:
            self._set(kept := View.dense(self._dtype, self._shape), reset * load(h))
            self._multiply(kept, 1)
        candidate = self._activated(1, self._input(2) + (reset * self._gate(2) if is_linear else self._gate(2)))
        self._set(h, (1 - update) * candidate + update * load(h))

    def _long(self, h: View, c: View) -> None:
        def opening(gate: int) -> Term:
            total = self._input(gate) + self._gate(gate)
            return self._activated(
                0, total + self._part(_PEEPHOLES, gate) * load(c) if self._site.has(_PEEPHOLES) else total
            )

        self._multiply(h, 4)
        enter = opening(0)
        forget = 1 - enter if self._site.call["input_forget"] else opening(2)
        self._set(c, forget * load(c) + enter * self._activated(1, self._input(3) + self._gate(3)))
        self._set(h, opening(1) * self._activated(2, load(c)))

    def _start(self, slot: int) -> View:
        site = self._site
        first: Term = Constant(0, self._dtype)
        if site.has(slot):
            first = load(site.view(slot), [_ROW, _SIDE, _UNIT] if site.call["layout"] else None)
        return site.store(View.dense(self._dtype, self._shape), where(self._length > 0, first, 0), "first state")

    def _multiply(self, state: View, count: int) -> None:
        """Work out what `state` adds to the next `count` gates."""
        sides, batch, hidden = self._shape
        width = count * hidden
        weights = self._weights.cut([Cut(0, sides), Cut(len(self._gates) * hidden, width), Cut(0, hidden)])
        state, step = self._in_integers(state) if self._site.has(_SCALES) else (state, None)
        dtype = INT32 if step else self._dtype
        sums = View.dense(dtype, (sides, batch, sizes.ceiling_divide(width, WIDEST_VECTOR) * WIDEST_VECTOR))
        pair = load(weights, [_SIDE, _UNIT, _SUMMED]).to(dtype) * load(state, [_SIDE, _ROW, _SUMMED]).to(dtype)
        product = None
        if weights.buffer.constant is not None and weights.is_static and width != 0:
            a, b = load(state, [_SIDE, _ROW, None]), weights.transposed((0, 2, 1)).split(0, sides, 1)
            product = Product(Accumulator(dtype), a, {}, hidden, b, 1, _UNIT)
        self._stores.append(Store(load(sums), Reduce("add", 0, {_SUMMED: hidden}, pair), {_UNIT: width}, product))
        for gate in range(count):
            total = load(sums, shift=SizeOf(gate * hidden))
            self._gates.append(total.to(self._dtype) * (self._part(_SCALES, gate) * step) if step else total)

    def _in_integers(self, state: View) -> tuple[View, Term]:
        """Each row in up to 16 bits, as many as its sums have room for, and what a unit of those stands for."""
        sides, batch, hidden = self._shape
        most = sizes.minimum(2**15 - 1, sizes.floor_divide(2**31 - 1, 255 * sizes.maximum(hidden, 1)))
        steps = View.dense(self._dtype, (sides, batch))
        peak = Reduce("maximum", _LEAST_PEAK, {_SUMMED: hidden}, abs(load(state, [_SIDE, _ROW, _SUMMED])))
        self._stores.append(Store(load(steps), peak / SizeOf(most).to(self._dtype), {}))
        # The last word of an odd row reaches one element further, where it meets a weight of zero.
        integers = View.dense(_INT16, (sides, batch, hidden + 1))
        rounded = apply("round", load(state) * (1 / load(steps))).to(INT32).to(_INT16)
        self._stores.append(Store(load(integers), rounded, {_UNIT: hidden}))
        return integers, load(steps)

    def _set(self, state: View, term: Term) -> None:
        self._stores.append(Store(load(state, guard=self._is_live), term, {_UNIT: self._form.hidden}))

    def _now(self, view: View, axes: list[int | None], skip: Any = 0) -> Load:
        return load(view, [None, *axes], self._time * SizeOf(view.strides[0]) + SizeOf(skip), self._is_live)

    def _input(self, gate: int) -> Term:
        term = self._now(self._inputs, [_ROW, _SIDE, None, _UNIT], gate * self._inputs.strides[3])
        return term + self._part(_BIAS, gate) if self._site.has(_BIAS) else term

    def _gate(self, gate: int) -> Term:
        term = self._gates[gate]
        return term + self._part(_BIAS, self._form.gates + gate) if self._site.has(_BIAS) else term

    def _part(self, slot: int, number: int) -> Term:
        """One of the vectors that lie end to end in each row of an input."""
        view = self._site.view(slot)
        return load(view, [_SIDE, _UNIT], SizeOf(number * self._form.hidden * view.strides[1]))

    def _activated(self, number: int, x: Term) -> Term:
        first, last = (self._form.activations[side][number] for side in (0, -1))
        result: Term = first(_FUNCTIONS, x)
        return result if first == last else where(Position(_SIDE).equals(0), result, last(_FUNCTIONS, x))
