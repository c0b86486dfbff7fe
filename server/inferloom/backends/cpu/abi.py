"""How the runner calls a kernel, and where a kernel finds its arguments. Everything is 64-bit words.

    kernel(job, task, tasks, scratch)      does the task-th of `tasks` shares of a step, for every request of a batch

    job       the requests that are still running, and the running total of their units
    table     one request: a header, and then one row for each step
    row       units, work, and the step's own arguments
    scratch   a worker's own. The first word is a note from one of its tasks to the next, and -1 at the start of a step

A unit is the smallest piece of a step that a task takes. What it computes never depends on which task takes it or on
what else is in the batch, so results have the same bits at any thread count and in any company.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inferloom.backends.cpu.builder import I64, POINTER, Function, Integer, Module, Value
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.binding import Address, Argument, Count
from inferloom.backends.lowering.stage import Arguments
from inferloom.backends.lowering.terms import Check
from inferloom.graph.sizes import Size

ENTRY = "kernel"
SCRATCH_BYTES = 4 * 2**20


class Job(enum.IntEnum):
    COUNT = 0
    TABLES = 1
    STARTS = 2
    # Where this step's row is in each table.
    ROW = 3
    WORKERS = 4


class Row(enum.IntEnum):
    UNITS = 0
    # In multiply-adds of a matrix product, of which a core does about a hundred thousand in a microsecond.
    WORK = 1


@dataclass
class Kernel:
    """The source holds no weight, address or name, so layers of one form share their code."""

    name: str
    source: str
    row: list[Argument | Check]
    # Operations and bytes, for profiles.
    cost: tuple[Size, Size] = (0, 0)


class Request:
    """One request's table, inside a kernel."""

    def __init__(self, table: Value, row: Integer, arguments: Arguments, largest_literal: float) -> None:
        self.table, self._row, self._arguments = table, table.at(row), arguments
        self._largest_literal = largest_literal

    def size(self, size: Size) -> Integer:
        return size if isinstance(size, int) and size <= self._largest_literal else self.word(size)

    def word(self, argument: Size | Check) -> Value:
        return self._row.at(self._arguments.place(argument)).load(I64, unchanging=True)

    def pointer(self, address: Address) -> Value:
        return self._row.at(self._arguments.place(address)).load(POINTER, unchanging=True)


class Generator:
    """A kernel being written."""

    # Fixed sizes above this are arguments too, so that layers which differ only in those are compiled once.
    largest_literal = math.inf

    def __init__(self, target: Target) -> None:
        self.target, self.module, self._arguments = target, Module(target.rounds_to_bfloat16), Arguments(len(Row))
        self.code: Function = self.module.function(ENTRY, POINTER, I64, I64, POINTER)
        job, self.task, self.tasks, scratch = self.code.parameters
        self._count, self._row = job.at(Job.COUNT).load(), job.at(Job.ROW).load()
        self._tables, self._starts = job.at(Job.TABLES).load(POINTER), job.at(Job.STARTS).load(POINTER)
        self.units = self._starts.at(self._count).load()
        self.workers, self.note = job.at(Job.WORKERS).load(), scratch
        self._scratch, self._used = scratch, 64

    def scratch(self, count: int, dtype: np.dtype) -> Value:
        """Memory of this worker's own, which lasts for one step."""
        start = self._used
        self._used += -(-count * dtype.itemsize // 64) * 64
        assert self._used <= SCRATCH_BYTES
        return self._scratch.at(start // 8)

    def request(self, table: Value) -> Request:
        return Request(table, self._row, self._arguments, self.largest_literal)

    def any_request(self) -> Request:
        """For the arguments that are the same in all."""
        return self.request(self._tables.load(POINTER))

    def share(self, total: Value) -> tuple[Value, Value]:
        """This task's part of `total` things."""
        return total * self.task // self.tasks, total * (self.task + 1) // self.tasks

    def spans(self, first: Value, last: Value) -> Iterator[tuple[Request, Value, Value]]:
        """The batch's units from `first` to `last`, as ranges of each request's own. No range is empty."""
        for number in self.code.range(0, self._count):
            start, stop = (self._starts.at(number + step).load() for step in (0, 1))
            low, high = self.code.maximum(first, start), self.code.minimum(last, stop)
            with self.code.when(low < high):
                yield self.request(self._tables.at(number).load(POINTER)), low - start, high - start

    def runs(self, first: Value, last: Value, length: Integer) -> Iterator[tuple[Value, Value, Value]]:
        """A range of things that lie in lines of `length`, as (line, start, stop) for each line that it touches."""
        code = self.code
        start = code.variable(first % length)
        for line in code.range(first // length, code.select(first < last, (last - 1) // length + 1, 0)):
            yield line, start.value, code.minimum(last - line * length, length)
            start.value = 0

    def finish(self, name: str, units: Size, work: Size) -> Kernel:
        return Kernel(name, str(self.module), [Count(units), Count(work), *self._arguments.places])
