"""The batching policy, with no threads and no clock."""

from inferloom.serving.backlog import Backlog


def backlog(*requests, max_batch=4):
    """At a price of one second for 100 elements, and a limit of one second."""
    result = Backlog(max_batch, max_seconds=1)
    result.learn(100, 1)
    for index, (elements, priority) in enumerate(requests):
        result.add(index, elements, priority)
    return result


def batches(backlog):
    return [list(backlog.take().values()) for _ in iter(backlog.__len__, 0)]


def test_a_batch_ends_at_the_most_requests():
    assert batches(backlog(*[(1, 0)] * 6)) == [[0, 1, 2, 3], [4, 5]]


def test_a_batch_ends_at_the_limit_of_work_and_a_large_request_is_not_overtaken():
    assert batches(backlog((60, 0), (40, 0), (1, 0), (500, 0), (1, 0))) == [[0, 1], [2], [3], [4]]


def test_higher_priorities_go_first_and_equal_ones_in_order():
    assert batches(backlog((1, 0), (1, -1), (1, 5), (1, 0), (1, 5))) == [[2, 4, 0, 3], [1]]


def test_a_request_runs_alone_until_a_price_is_known():
    unpriced = Backlog(4, 1)
    for index in range(2):
        unpriced.add(index, 1, 0)
    assert batches(unpriced) == [[0], [1]]


def test_one_slow_batch_is_soon_forgotten():
    waiting = backlog(*[(10, 0)] * 5)
    waiting.learn(10, 100)
    assert len(waiting.take()) == 1
    for _ in range(10):
        waiting.learn(10, 0.1)
    assert len(waiting.take()) == 4


def test_a_request_can_be_withdrawn_only_while_it_waits():
    waiting = backlog((1, 0))
    leaving, staying = waiting.add("leaving", 1, 0), waiting.add("staying", 1, 0)
    assert waiting.withdraw(leaving)
    assert batches(waiting) == [[0, "staying"]]
    assert not waiting.withdraw(staying)
