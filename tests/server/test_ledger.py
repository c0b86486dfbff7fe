"""The ledger, the pool of arenas and the cgroup's limit, with no server."""

import numpy as np
import pytest

from inferloom.backends.cpu.arenas import Arena, ArenaPool
from inferloom.budget import Ledger
from inferloom.cgroup import memory_limit
from tests.server.calls import eventually

MIB = 1 << 20


def arena(size):
    return Arena(np.empty(size, np.uint8), 0, used=size)


def test_arenas_give_way_oldest_first_and_displace_nothing():
    pool = ArenaPool(ledger := Ledger(100), idle_seconds=600)
    old, new = arena(30), arena(40)
    for each in (old, new, arena(31)):
        pool.keep(each)
    assert not ledger.take("state", 101)
    assert ledger.held["arenas"] == 70
    assert ledger.take("state", 50)
    assert (ledger.total, ledger.free, pool.take(1), pool.take(1)) == (90, 50, new, None)


def test_a_small_run_leaves_a_large_arena_to_expire_and_a_larger_run_drops_it():
    pool = ArenaPool(ledger := Ledger(1 << 30), idle_seconds=600)
    pool.keep(arena(100 * MIB))
    assert (pool.take(MIB), ledger.total) == (None, 100 * MIB)
    assert (pool.take(101 * MIB), ledger.total) == (None, 0)


def test_idle_arenas_expire_every_time():
    pool = ArenaPool(ledger := Ledger(100), idle_seconds=0.01)
    for _ in range(2):
        pool.keep(arena(30))
        eventually(lambda: ledger.total == 0)
        assert pool.take(1) is None


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "5000\n", "memory.max": "7000\n"}, 5000),
        ("0::/", {"memory.max": "7000\n"}, 7000),
        ("4:memory:/a\n1:cpu:/b\n0::/", {"memory/a/memory.limit_in_bytes": "3000\n"}, 3000),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "4000\n"}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ("0::/a", {}, None),
    ],
)
def test_the_memory_limit_is_the_least_on_the_way_to_the_root(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    physical = memory_limit(tmp_path, tmp_path / "absent")
    assert physical > 100 * MIB
    assert memory_limit(tmp_path, tmp_path / "membership") == (expected or physical)
