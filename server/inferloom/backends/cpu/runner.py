"""The native code that takes a batch through the steps of a stage, and that the pool's workers run.

The thread that calls `run` leads. For a step that is worth sharing it deals the tasks into one range per worker, opens
a gate, and works through its own range and then the others'. Then it shuts the gate and waits only for the workers that
got in, so one that is asleep or has lost its core holds nothing up.

Each request has its own next step, which a jump may change. The earliest of them is run, for the requests that are at
it, so those that branch apart meet again.

Runs take turns at the pool in the order of their arrival. A long one goes to the back of the queue between steps.
"""

import enum
from collections.abc import Callable

from inferloom.backends.cpu.abi import Job, Row
from inferloom.backends.cpu.builder import I32, I64, POINTER, Function, Module, Value
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.stage import CANCELLED, Header

# Words that different threads write lie in different pairs of cache lines.
APART = 16
SHUT = 1 << 62
# In units of work: the least that is worth a task, and the most that a run does while another waits.
_TASK_WORK, _TURN_WORK = 300_000, 200_000_000
# What the least of steps counts as, so that a loop of them gives way too.
_STEP_WORK = 10_000
_TASKS_PER_WORKER = 8
# A spin is 20 to 50 ns. Workers wait longer between the steps of a run than they do for the next run.
_SPINS_IN_RUN, _SPINS_AFTER_RUN, _SPINS_BEFORE_YIELDING = 40_000, 2_000, 2_000
_FUTEX = {"x86_64": 202, "aarch64": 98}
_WAIT, _WAKE = 128, 129


class Shared(enum.IntEnum):
    """The words of the pool. Each worker's follow them."""

    GATE = 0
    KERNEL = APART
    JOB = APART + 1
    TASKS = APART + 2
    NEXT_TICKET = 2 * APART
    SERVING = 2 * APART + 1
    END = 3 * APART


class Own(enum.IntEnum):
    """The words of one worker. The leader is worker 0."""

    SIGNAL = 0
    IS_ASLEEP = 1
    POOL = 2
    NUMBER = 3
    SCRATCH = 4
    NEXT_TASK = APART
    END = 2 * APART


def runner_source(target: Target) -> str:
    """`run(pool, steps, step count, tables, request count, threads, scratch)` and `serve(worker)`.

    A step is its kernel's address and the place of its row. Requests stop before the step that `step count` numbers,
    and a later call takes them on from there. `tables` has room for three words a request, and one.
    """
    module = Module()
    work = module.function("work", POINTER, I64, POINTER, linkage="internal")
    _work(work, *work.parameters)
    _serve(module.function("serve", POINTER), work, target)
    _run(module.function("run", POINTER, POINTER, I64, POINTER, I64, I64, POINTER), work, target)
    return str(module)


def _own(pool: Value, worker: Value) -> Value:
    return pool.at(worker * Own.END + Shared.END)


def _work(code: Function, pool: Value, worker: Value, scratch: Value) -> None:
    kernel, job = pool.at(Shared.KERNEL).load(POINTER), pool.at(Shared.JOB).load(POINTER)
    tasks, workers = pool.at(Shared.TASKS).load(), job.at(Job.WORKERS).load()
    with code.when(worker < workers):
        scratch.store(-1)
        for turn in code.range(0, workers):
            owner = (worker + turn) % workers
            counter, end = _own(pool, owner).at(Own.NEXT_TASK), tasks * (owner + 1) // workers
            with code.loop() as loop:
                loop.leave_unless(counter.atomic_load() < end)
                loop.leave_unless((task := counter.atomic("add", 1)) < end)
                code.call(kernel, None, job, task, tasks, scratch)


def _serve(code: Function, work: Function, target: Target) -> None:
    (own,) = code.parameters
    pool, signal = own.at(Own.POOL).load(POINTER), own.at(Own.SIGNAL)
    seen = code.variable(0, I32)
    with code.loop():
        spins = code.variable(0)
        with code.loop() as waiting:
            waiting.leave_unless(signal.atomic_load(I32).equals(seen.value))
            _pause(code, target)
            spins.value += 1
            is_idle = pool.at(Shared.NEXT_TICKET).atomic_load(I32).equals(pool.at(Shared.SERVING).atomic_load(I32))
            with code.when(spins.value > code.select(is_idle, _SPINS_AFTER_RUN, _SPINS_IN_RUN)):
                own.at(Own.IS_ASLEEP).atomic("xchg", 1)
                _futex(code, target, signal, _WAIT, seen.value.to(I64))
                own.at(Own.IS_ASLEEP).atomic("xchg", 0)
        seen.value = signal.atomic_load(I32)
        with code.when(pool.at(Shared.GATE).atomic("add", 1) < SHUT):
            code.call(work, None, pool, own.at(Own.NUMBER).load(), own.at(Own.SCRATCH).load(POINTER))
        pool.at(Shared.GATE).atomic("add", -1)


def _run(code: Function, work: Function, target: Target) -> None:
    pool, steps, step_count, tables, count, threads, scratch = code.parameters
    job, running, starts = code.reserve(I64, len(Job)), tables.at(count), tables.at(count * 2)
    job.at(Job.TABLES).store(running)
    job.at(Job.STARTS).store(starts)
    # The work done in this turn at the pool, or -1 without one.
    spent = code.variable(-1)

    def end_turn() -> None:
        serving = pool.at(Shared.SERVING).atomic("add", 1, I32) + 1
        with code.when(~pool.at(Shared.NEXT_TICKET).atomic_load(I32).equals(serving)):
            _futex(code, target, pool.at(Shared.SERVING), _WAKE, 2**31 - 1)
        spent.value = -1

    with code.loop() as stepping:
        stepping.leave_unless((step := _earliest(code, tables, count, step_count)) < step_count)
        kernel, row = steps.at(step * 2).load(POINTER), steps.at(step * 2 + 1).load()
        units, effort = _gather(code, job, tables, count, step, row)
        with code.when(units > 0):
            tasks = code.select(threads > 1, code.minimum(effort // _TASK_WORK, threads * _TASKS_PER_WORKER), 1)
            with code.when(tasks <= 1):
                job.at(Job.WORKERS).store(1)
                scratch.store(-1)
                code.call(kernel, None, job, 0, 1, scratch)
                with code.when(spent.value >= 0):
                    spent.value += effort + _STEP_WORK
            with code.when(tasks > 1):
                with code.when(spent.value < 0):
                    _await_turn(code, target, pool)
                    spent.value = 0
                _lead(code, target, pool, kernel, job, tasks, threads, lambda: code.call(work, None, pool, 0, scratch))
                spent.value += effort
        with code.when(spent.value > _TURN_WORK):
            queue = pool.at(Shared.NEXT_TICKET).atomic_load(I32) - pool.at(Shared.SERVING).atomic_load(I32)
            spent.value = _TURN_WORK + 1
            with code.when(~queue.equals(1)):
                end_turn()
    with code.when(spent.value >= 0):
        end_turn()


def _earliest(code: Function, tables: Value, count: Value, end: Value) -> Value:
    """The next step of any request that has neither failed nor been cancelled, or `end`."""
    earliest = code.variable(end)
    for number in code.range(0, count):
        table = tables.at(number).load(POINTER)
        with code.when(table.at(Header.CANCELLATION).load(POINTER).atomic_load() > 0):
            table.at(Header.STATUS).claim(CANCELLED)
        with code.when(table.at(Header.STATUS).load().equals(0)):
            earliest.value = code.minimum(earliest.value, table.at(Header.NEXT_STEP).load())
    return earliest.value


def _gather(code: Function, job: Value, tables: Value, count: Value, step: Value, row: Value) -> tuple[Value, Value]:
    """Fill in the job from the requests that are at this step, and move them on. Gives their units and work."""
    running, starts = job.at(Job.TABLES).load(POINTER), job.at(Job.STARTS).load(POINTER)
    found, units, effort = code.variable(0), code.variable(0), code.variable(0)
    for number in code.range(0, count):
        table = tables.at(number).load(POINTER)
        with code.when(table.at(Header.STATUS).load().equals(0) & table.at(Header.NEXT_STEP).load().equals(step)):
            table.at(Header.NEXT_STEP).store(step + 1)
            running.at(found.value).store(table)
            starts.at(found.value).store(units.value)
            found.value += 1
            units.value += table.at(row + Row.UNITS).load()
            effort.value += table.at(row + Row.WORK).load()
    starts.at(found.value).store(units.value)
    job.at(Job.COUNT).store(found.value)
    job.at(Job.ROW).store(row)
    return units.value, effort.value


def _await_turn(code: Function, target: Target, pool: Value) -> None:
    ticket = pool.at(Shared.NEXT_TICKET).atomic("add", 1, I32)
    with code.loop() as loop:
        loop.leave_unless(~(serving := pool.at(Shared.SERVING).atomic_load(I32)).equals(ticket))
        _futex(code, target, pool.at(Shared.SERVING), _WAIT, serving.to(I64))


def _lead(
    code: Function,
    target: Target,
    pool: Value,
    kernel: Value,
    job: Value,
    tasks: Value,
    threads: Value,
    work: Callable[[], None],
) -> None:
    workers, gate = code.minimum(tasks, threads), pool.at(Shared.GATE)
    tasks = tasks - tasks % workers
    job.at(Job.WORKERS).store(workers)
    for word, value in ((Shared.KERNEL, kernel), (Shared.JOB, job), (Shared.TASKS, tasks)):
        pool.at(word).store(value)
    for worker in code.range(0, workers):
        _own(pool, worker).at(Own.NEXT_TASK).store(tasks * worker // workers)
    gate.atomic("and", ~SHUT)
    for worker in code.range(1, workers):
        own = _own(pool, worker)
        own.at(Own.SIGNAL).atomic("add", 1, I32)
        with code.when(own.at(Own.IS_ASLEEP).atomic_load() > 0):
            _futex(code, target, own.at(Own.SIGNAL), _WAKE, 1)
    work()
    gate.atomic("or", SHUT)
    spins = code.variable(0)
    with code.loop() as loop:
        loop.leave_unless(gate.atomic_load() > SHUT)
        _pause(code, target)
        spins.value += 1
        with code.when(spins.value > _SPINS_BEFORE_YIELDING):
            code.call("sched_yield", I32)


def _pause(code: Function, target: Target) -> None:
    if target.architecture == "x86_64":
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.call("llvm.aarch64.isb", None, code.value(15, I32))


def _futex(code: Function, target: Target, word: Value, operation: int, value: Value | int) -> None:
    code.call("syscall", I64, _FUTEX[target.architecture], word, operation, value, 0)
