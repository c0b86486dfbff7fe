"""The native code that takes a batch through the steps of a stage, and that the pool's workers run.

The thread that calls `run` leads. For a step that is worth sharing it deals the tasks into one range per worker, opens
a gate, and works through its own range and then the others'. Then it shuts the gate and waits only for the workers that
got in, so one that is asleep holds nothing up. If that takes long it sleeps, since the worker may need its core.

Each request has its own next step, which a jump may change. The earliest of them is run, for the requests that are at
it, so those that branch apart meet again.

Runs hold groups of cores side by side. Before each shared step, a run takes its even share of the row of cores, by its
rank among the groups that are held. The leader stands in for the first core of its share, whose worker sleeps.

    one run       L w w w w w w w
    three runs    L w|L w w|L w w

A run that ends has replies to send, and a worker that is preempted for those holds up its whole group. So for a moment
the others leave one core free.

While shares change, two leaders may call one worker. It joins one of them, and the other's tasks are taken by the rest.

There is at most one group to a core. Further runs wait in the order of their arrival, and a long one then goes to the
back of the queue between steps.
"""

import enum
from typing import NamedTuple

from inferloom.backends.cpu.abi import Job, Row
from inferloom.backends.cpu.builder import I32, I64, POINTER, Function, Module, Value
from inferloom.backends.cpu.target import Target
from inferloom.backends.lowering.stage import CANCELLED, Header

# Words that different threads write lie in different pairs of cache lines.
APART = 16
SHUT = 1 << 62
# One for each bit of a word.
MOST_GROUPS = 64
# In units of work: the least that is worth a task, and the most that a run does while another waits.
_TASK_WORK, _TURN_WORK = 300_000, 200_000_000
# For how much of each core's work a share that has grown leaves one core free: about 10 ms.
_GRACE_WORK = 500_000_000
# What the least of steps counts as, so that a loop of them gives way too.
_STEP_WORK = 10_000
_TASKS_PER_WORKER = 16
# A spin is 20 to 50 ns. Workers wait longer between the steps of a run than they do for the next run.
_SPINS_IN_RUN, _SPINS_AFTER_RUN, _SPINS_AT_GATE = 40_000, 2_000, 2_000
_FUTEX = {"x86_64": 202, "aarch64": 98}
_WAIT, _WAKE = 128, 129


class Shared(enum.IntEnum):
    """The words of the pool. Each worker's follow them."""

    CORES = 0
    # Where the first group is, and the words from one to the next.
    GROUPS = 1
    GROUP_WORDS = 2
    # A bit for each group that a run holds.
    HELD = APART
    NEXT_TICKET = 2 * APART
    ENDED_TURNS = 2 * APART + 1
    END = 3 * APART


class Own(enum.IntEnum):
    """The words of one core's worker. Core 0 has none, since a leader always stands in for it."""

    SIGNAL = 0
    IS_ASLEEP = 1
    POOL = 2
    SCRATCH = 3
    # The group that called it last, its place in that group, and the groups that were held then.
    GROUP = 4
    PLACE = 5
    HELD = 6
    END = APART


class Group(enum.IntEnum):
    """The words of one group. The next task of each place in it follows them, APART from the next."""

    GATE = 0
    # Whether its leader sleeps until the last worker has left.
    IS_ASLEEP = 1
    KERNEL = APART
    JOB = APART + 1
    TASKS = APART + 2
    END = 2 * APART


class _Share(NamedTuple):
    group: Value
    held: Value
    first_core: Value
    cores: Value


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


def _next_task(group: Value, place: Value) -> Value:
    return group.at(place * APART + Group.END)


def _work(code: Function, group: Value, place: Value, scratch: Value) -> None:
    kernel, job = group.at(Group.KERNEL).load(POINTER), group.at(Group.JOB).load(POINTER)
    tasks, workers = group.at(Group.TASKS).load(), job.at(Job.WORKERS).load()
    with code.when(place < workers):
        scratch.store(-1)
        for turn in code.range(0, workers):
            owner = (place + turn) % workers
            counter, end = _next_task(group, owner), tasks * (owner + 1) // workers
            with code.loop() as loop:
                loop.leave_unless(counter.atomic_load() < end)
                loop.leave_unless((task := counter.atomic("add", 1)) < end)
                code.call(kernel, None, job, task, tasks, scratch)


def _serve(code: Function, work: Function, target: Target) -> None:
    (own,) = code.parameters
    pool, signal = own.at(Own.POOL).load(POINTER), own.at(Own.SIGNAL)
    seen, held = code.variable(0, I32), code.variable(-1)
    with code.loop():
        spins = code.variable(0)
        with code.loop() as waiting:
            waiting.leave_unless(signal.atomic_load(I32).equals(seen.value))
            _pause(code, target)
            spins.value += 1
            # Once a run has come or gone, this core may be a leader's.
            is_wanted = pool.at(Shared.HELD).atomic_load().equals(held.value)
            with code.when(spins.value > code.select(is_wanted, _SPINS_IN_RUN, _SPINS_AFTER_RUN)):
                own.at(Own.IS_ASLEEP).atomic("xchg", 1)
                _futex(code, target, signal, _WAIT, seen.value.to(I64))
                own.at(Own.IS_ASLEEP).atomic("xchg", 0)
        seen.value = signal.atomic_load(I32)
        group, held.value = own.at(Own.GROUP).atomic_load(POINTER), own.at(Own.HELD).atomic_load()
        with code.when(group.at(Group.GATE).atomic("add", 1) < SHUT):
            code.call(work, None, group, own.at(Own.PLACE).atomic_load(), own.at(Own.SCRATCH).load(POINTER))
        is_last = group.at(Group.GATE).atomic("add", -1).equals(SHUT + 1)
        with code.when(is_last & (group.at(Group.IS_ASLEEP).atomic_load() > 0)):
            _futex(code, target, group.at(Group.GATE), _WAKE, 1)


def _run(code: Function, work: Function, target: Target) -> None:
    pool, steps, step_count, tables, count, threads, scratch = code.parameters
    job, running, starts = code.reserve(I64, len(Job)), tables.at(count), tables.at(count * 2)
    job.at(Job.TABLES).store(running)
    job.at(Job.STARTS).store(starts)
    # The number of the group that it holds, or -1, and the work done since it took that.
    number, spent = code.variable(-1), code.variable(0)
    # The cores of its share, and the work that each has done since that share grew.
    settled, since = code.variable(0), code.variable(0)

    def end_turn() -> None:
        pool.at(Shared.HELD).atomic("and", ~(code.value(1) << number.value))
        ended = pool.at(Shared.ENDED_TURNS).atomic("add", 1, I32) + 1
        with code.when(~pool.at(Shared.NEXT_TICKET).atomic_load(I32).equals(ended)):
            _futex(code, target, pool.at(Shared.ENDED_TURNS), _WAKE, 2**31 - 1)
        number.value = -1

    with code.loop() as stepping:
        stepping.leave_unless((step := _earliest(code, tables, count, step_count)) < step_count)
        kernel, row = steps.at(step * 2).load(POINTER), steps.at(step * 2 + 1).load()
        units, effort = _gather(code, job, tables, count, step, row)
        with code.when(units > 0):
            workers, most_tasks = code.variable(1), effort // _TASK_WORK
            with code.when((threads > 1) & (most_tasks > 1)):
                with code.when(number.value < 0):
                    number.value, spent.value, settled.value = _await_group(code, target, pool), 0, SHUT
                share = _share(code, pool, number.value)
                with code.when((share.cores <= settled.value) | (since.value >= _GRACE_WORK)):
                    settled.value, since.value = share.cores, 0
                cores = share.cores - (share.cores > settled.value).to(I64)
                since.value += effort // cores
                workers.value = code.minimum(code.minimum(cores, threads), most_tasks)
                with code.when(workers.value > 1):
                    tasks = code.minimum(most_tasks, workers.value * _TASKS_PER_WORKER)
                    job.at(Job.WORKERS).store(workers.value)
                    _open(code, target, pool, share, kernel, job, tasks - tasks % workers.value)
                    code.call(work, None, share.group, 0, scratch)
                    _shut(code, target, share.group)
            with code.when(workers.value <= 1):
                job.at(Job.WORKERS).store(1)
                scratch.store(-1)
                code.call(kernel, None, job, 0, 1, scratch)
            spent.value = code.minimum(spent.value + effort + _STEP_WORK, _TURN_WORK)
        with code.when((number.value >= 0) & (spent.value >= _TURN_WORK)):
            runs = pool.at(Shared.NEXT_TICKET).atomic_load(I32) - pool.at(Shared.ENDED_TURNS).atomic_load(I32)
            with code.when(runs > _groups(code, pool)):
                end_turn()
    with code.when(number.value >= 0):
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


def _groups(code: Function, pool: Value) -> Value:
    groups: Value = code.minimum(pool.at(Shared.CORES).atomic_load(), MOST_GROUPS)
    return groups.to(I32)


def _await_group(code: Function, target: Target, pool: Value) -> Value:
    """Gives its number. A run lets go of its group before its turn ends, so whoever has a turn finds one free."""
    ticket, held = pool.at(Shared.NEXT_TICKET).atomic("add", 1, I32), pool.at(Shared.HELD)
    with code.loop() as loop:
        loop.leave_unless(ticket - (ended := pool.at(Shared.ENDED_TURNS).atomic_load(I32)) >= _groups(code, pool))
        _futex(code, target, pool.at(Shared.ENDED_TURNS), _WAIT, ended.to(I64))
    with code.loop() as loop:
        lowest_free = ~(before := held.atomic_load()) & (before + 1)
        loop.leave_unless(~(held.atomic("or", lowest_free) & lowest_free).equals(0))
    return code.intrinsic("ctpop", lowest_free - 1)


def _share(code: Function, pool: Value, number: Value) -> _Share:
    held, cores = pool.at(Shared.HELD).atomic_load(), pool.at(Shared.CORES).atomic_load()
    runs, rank = code.intrinsic("ctpop", held), code.intrinsic("ctpop", held & ((code.value(1) << number) - 1))
    group = pool.at(Shared.GROUPS).load(POINTER).at(number * pool.at(Shared.GROUP_WORDS).load())
    first = cores * rank // runs
    return _Share(group, held, first, cores * (rank + 1) // runs - first)


def _open(code: Function, target: Target, pool: Value, share: _Share, kernel: Value, job: Value, tasks: Value) -> None:
    group, workers = share.group, job.at(Job.WORKERS).load()
    for word, value in ((Group.KERNEL, kernel), (Group.JOB, job), (Group.TASKS, tasks)):
        group.at(word).store(value)
    for place in code.range(0, workers):
        _next_task(group, place).store(tasks * place // workers)
    group.at(Group.GATE).atomic("and", ~SHUT)
    for place in code.range(1, workers):
        own = pool.at((share.first_core + place) * Own.END + Shared.END)
        for field, value in ((Own.GROUP, group), (Own.PLACE, place), (Own.HELD, share.held)):
            code.do(f"store atomic {value}, {own.at(field)} monotonic, align 8")
        own.at(Own.SIGNAL).atomic("add", 1, I32)
        with code.when(own.at(Own.IS_ASLEEP).atomic_load() > 0):
            _futex(code, target, own.at(Own.SIGNAL), _WAKE, 1)


def _shut(code: Function, target: Target, group: Value) -> None:
    gate = group.at(Group.GATE)
    gate.atomic("or", SHUT)
    spins = code.variable(0)
    with code.loop() as loop:
        loop.leave_unless((inside := gate.atomic_load() - SHUT) > 0)
        _pause(code, target)
        spins.value += 1
        with code.when(spins.value > _SPINS_AT_GATE):
            group.at(Group.IS_ASLEEP).atomic("xchg", 1)
            _futex(code, target, gate, _WAIT, inside)
            group.at(Group.IS_ASLEEP).atomic("xchg", 0)


def _pause(code: Function, target: Target) -> None:
    if target.architecture == "x86_64":
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.call("llvm.aarch64.isb", None, code.value(15, I32))


def _futex(code: Function, target: Target, word: Value, operation: int, value: Value | int) -> None:
    code.call("syscall", I64, _FUTEX[target.architecture], word, operation, value, 0)
