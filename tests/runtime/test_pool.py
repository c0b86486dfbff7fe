"""Scheduling on more workers than this machine may have cores. Kernels written in Python show who runs what."""

import ctypes
import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferloom
from inferloom.backends.base import Cancellation
from inferloom.backends.cache import KernelCache
from inferloom.backends.cpu import pool, runner
from inferloom.backends.cpu.abi import Job, Row
from inferloom.backends.cpu.memory import address_of
from inferloom.backends.lowering.stage import Header
from inferloom.runtime import Options
from tests.runtime.harness import assert_same_bits, build

PATIENCE = 20
Kernel = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@functools.cache
def pool_of(size):
    return pool.Pool(KernelCache(Options().cache_folder), size)


@pytest.fixture(params=[16, 64])
def wide(request):
    return pool_of(request.param)


def run(on, kernels, work, cancellation=None):
    """One request through steps of this much work. Gives how many it took."""
    pointers = {each: Kernel(each) for each in kernels}
    steps = np.array([(ctypes.cast(pointers[each], ctypes.c_void_p).value, len(Header)) for each in kernels], np.int64)
    table, scratch = np.zeros(len(Header) + len(Row), np.int64), np.zeros(8, np.int64)
    cancellation = cancellation or Cancellation()
    table[[Header.CANCELLATION, len(Header) + Row.UNITS, len(Header) + Row.WORK]] = cancellation.address, 1, work
    on.run(address_of(steps), len(steps), [address_of(table)], on.size, address_of(scratch))
    return table[Header.NEXT_STEP]


def together(count, function):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


@pytest.mark.parametrize("runs", [1, 3, 7])
def test_runs_share_every_core_evenly(wide, runs):
    all_hold, met, begun = threading.Event(), set(), set()
    leaders, all_met, waits = threading.Barrier(runs, all_hold.set), threading.Event(), []

    def lead(_):
        leader, widths = threading.get_ident(), []

        def hold(job, task, tasks, scratch):
            (leaders if threading.get_ident() == leader and not all_hold.is_set() else all_hold).wait(PATIENCE)

        def meet(job, task, tasks, scratch):
            widths.append(job[Job.WORKERS])
            met.add(threading.get_ident())
            begun.add(leader)
            # A worker that was called for the first step may join the second late, and be counted in a run's place.
            if len(met) >= wide.size and len(begun) == runs:
                all_met.set()
            waits.append(all_met.wait(PATIENCE))

        run(wide, [hold, meet], wide.size * runner._TASK_WORK)
        return widths[0]

    widths = together(runs, lead)
    assert all(waits) and sum(widths) == wide.size
    assert max(widths) - min(widths) <= 1


def test_no_worker_sleeps_through_its_call(wide):
    everyone = threading.Barrier(wide.size)
    for pause in np.geomspace(1e-5, 0.05, 12):
        run(wide, [lambda *_: everyone.wait(PATIENCE)], wide.size * runner._TASK_WORK)
        assert not everyone.broken
        time.sleep(pause)


def test_a_run_that_is_left_alone_takes_the_last_core_only_after_a_while(wide):
    other_holds, both_hold, other_ended, widths = threading.Event(), threading.Event(), threading.Event(), {}

    def other():
        run(wide, [lambda *_: other_holds.set() or both_hold.wait(PATIENCE)], wide.size * runner._TASK_WORK)
        other_ended.set()

    def step(number):
        def kernel(job, task, tasks, scratch):
            widths[number] = job[Job.WORKERS]
            both_hold.set()
            other_ended.wait(PATIENCE)

        return kernel

    threading.Thread(target=other).start()
    assert other_holds.wait(PATIENCE)
    run(wide, [*map(step, range(5))], wide.size * runner._GRACE_WORK // 3)
    assert [widths[number] for number in (0, 1, 4)] == [wide.size // 2, wide.size - 1, wide.size]


def test_a_leader_that_sleeps_for_a_slow_worker_is_woken(wide):
    leader, entered, slow = threading.get_ident(), threading.Event(), []

    def kernel(job, task, tasks, scratch):
        if threading.get_ident() == leader:
            entered.wait(PATIENCE)
        else:
            entered.set()
            time.sleep(0.02)
            slow.append(task)

    assert run(wide, [kernel], wide.size * runner._TASK_WORK) == 1 and slow


def test_each_task_is_done_once_while_runs_come_and_go(wide):
    def lead(number):
        for length in range(1, 4):
            done = [[] for _ in range(length)]
            kernels = [lambda job, task, tasks, _, own=own: own.append((task, tasks)) for own in done]
            run(wide, kernels, (2 + number % 20) * runner._TASK_WORK)
            assert all(sorted(own) == [(task, own[0][1]) for task in range(own[0][1])] and own for own in done)

    together(wide.size + 8, lead)


def test_with_more_runs_than_cores_long_ones_give_way(wide):
    count, steps, stop = wide.size + 5, 20_000, Cancellation()
    begun, alone, crowds = set(), set(), []

    def lead(number):
        def kernel(job, task, tasks, scratch):
            begun.add(number)
            if job[Job.WORKERS] == 1:
                alone.add(number)
                time.sleep(0.002)
                crowds.append(len(alone))
                alone.remove(number)
            if len(begun) == count and crowds:
                stop.cancel()

        return run(wide, [kernel] * steps, runner._TURN_WORK, stop)

    assert all(0 < taken < steps for taken in together(count, lead))
    assert max(crowds) <= wide.size


def test_answers_keep_their_bits_in_any_group(wide, monkeypatch):
    body = """c = Conv<pads=[1,1,1,1]>(x, k); r = Reshape(c, rows); q = MatMul(r, w); t = Transpose<perm=[0,2,1]>(q)
        s = MatMul(q, t); p = Softmax(s); a = MatMul(p, q); y = LayerNormalization(a, gain)"""
    weights = {"k": "float[32,32,3,3]", "rows": [0, -1, 128], "w": "float[128,96]", "gain": "float[96]"}
    model, random = build(body, {"x": "float[n,32,h,32]"}, weights), np.random.default_rng(0)
    feeds = [{"x": random.normal(0, 0.1, (n, 32, h, 32)).astype("f")} for n, h in ((1, 8), (2, 20), (3, 33))]
    expected = list(map(inferloom.load(model, backends=["cpu"], threads=1).run, feeds))
    monkeypatch.setattr(pool, "_pools", [wide])
    network = inferloom.load(model, backends=["cpu"])

    def ask(number):
        for answer, alone in zip(network.run_batch(feeds[number % 3 :]), expected[number % 3 :], strict=True):
            assert_same_bits(answer, alone)

    for runs in (1, 3, wide.size + 2):
        together(runs, ask)
