"""The scheduler and the pages, with no model: a page holds the tokens that were written to it."""

import random

import pytest

from inferloom.budget import LEDGER
from inferloom.generation import Limits, Stream
from inferloom.generation.pages import PagePool
from inferloom.generation.scheduler import Chunking, Scheduler


class Counted:
    def __init__(self, count):
        self.left, self.errors = count, []

    def end(self, error):
        self.errors.append(error)


@pytest.fixture
def make():
    made = []

    def make(most_tokens=0, chunking=Chunking.ANYWHERE, page_bytes=1000, **limits):
        made.append(Scheduler(PagePool(page_bytes, dict, most_tokens), chunking, Limits(**limits)))
        return made[-1]

    yield make
    for scheduler in made:
        for stream in (*scheduler.running, *scheduler.waiting):
            scheduler.end(stream)
        scheduler.pool.close()


def add(scheduler, tokens, count=5, **options):
    scheduler.add(stream := Stream(tokens, Counted(count), **options))
    return stream


def step(scheduler, now=0):
    work = scheduler.plan(now)
    for stream, count in work:
        for place in range(stream.computed, stream.computed + count):
            page = stream.pages[place // 64]
            assert page.users == 1 and page.digest is None
            page.memory[place % 64] = hash(tuple(stream.tokens[: place + 1]))
        scheduler.advance(stream, count)
        for place in range(0, stream.computed, 21):
            assert stream.pages[place // 64].memory[place % 64] == hash(tuple(stream.tokens[: place + 1]))
        if not stream.pending:
            stream.reader.left -= 1
            stream.tokens.append(sum(stream.tokens) % 3) if stream.reader.left else scheduler.end(stream)
    return dict(work)


def test_a_long_prompt_is_cut_so_that_running_and_short_streams_go_on(make):
    scheduler = make(token_budget=32)
    running = add(scheduler, [1], 99)
    step(scheduler)
    long, short = add(scheduler, [2] * 2000), add(scheduler, [3] * 10)
    assert step(scheduler) == {running: 1, long: 21, short: 10}
    assert step(scheduler) == {running: 1, short: 1, long: 30}


def test_a_higher_priority_preempts_and_the_youngest_gives_way(make):
    scheduler = make(most_tokens=128)
    old, young = add(scheduler, [1] * 60, 50), add(scheduler, [2] * 60, 50)
    step(scheduler)
    urgent = add(scheduler, [3] * 10, 2, priority=1)
    assert step(scheduler).keys() == {old, urgent} and scheduler.waiting == [young]


def test_a_paused_stream_waits_and_loses_its_pages_first(make):
    scheduler = make(most_tokens=128)
    slow, other = add(scheduler, [1] * 60, 50), add(scheduler, [2] * 64, 50)
    step(scheduler)
    slow.is_paused = True
    assert step(scheduler) == {other: 1} and not slow.pages


def test_what_cannot_go_on_ends_with_its_cause(make):
    scheduler = make(most_tokens=128)
    large, growing = add(scheduler, [1] * 129), add(scheduler, [2] * 127)
    late, cancelled = add(scheduler, [3], deadline=1), add(scheduler, [4])
    cancelled.cancellation.cancel()
    for _ in range(3):
        step(scheduler, now=2)
    for stream in (large, growing):
        assert "no room for 129 tokens: it holds 128 at most" in str(stream.reader.errors[0])
    assert [each.reader.errors[0].status for each in (late, cancelled)] == ["DEADLINE_EXCEEDED", "CANCELLED"]


def test_prefixes_of_one_model_give_way_to_the_streams_of_another(make, monkeypatch):
    monkeypatch.setattr(LEDGER, "budget", 2**40)
    one, other = (make(page_bytes=2**36) for _ in range(2))
    add(one, [1] * 193, 1)
    step(one)
    assert one.pool.cached == 3
    stream = add(other, [1] * 380, 1)
    step(other)
    assert stream.reader.errors == [None] and one.pool.cached < 3 and LEDGER.held["kv_cache"] <= 2**38


@pytest.mark.parametrize("chunking", Chunking)
@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_ends_once_each_and_leaves_only_prefixes(make, seed, chunking):
    draw, streams = random.Random(seed), []
    scheduler = make(most_tokens=640, chunking=chunking, max_streams=5, token_budget=40)
    for _ in range(150):
        if draw.random() < 0.2:
            tokens = [draw.randrange(2)] * draw.choice([0, 64, 130]) + [draw.randrange(3)] * draw.randrange(1, 80)
            streams.append(add(scheduler, tokens, draw.randrange(1, 90), priority=draw.randrange(2)))
        if streams and draw.random() < 0.1:
            draw.choice(streams).cancellation.cancel()
        if streams and draw.random() < 0.2:
            draw.choice(streams).is_paused ^= True
        step(scheduler)
        assert scheduler.pool.used + scheduler.pool.cached <= 10 and len(scheduler.running) <= 5
    for stream in streams:
        stream.is_paused = False
    while scheduler.running or scheduler.waiting:
        step(scheduler)
    assert all(len(each.reader.errors) == 1 for each in streams) and scheduler.pool.used == 0
    assert all(each.reader.errors == [None] for each in streams if not each.cancellation.is_cancelled)
