"""A load makes a million objects and frees few. Python's collector would spend a fifth of it looking at them."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_YOUNG_OBJECTS = 100_000

_lock = threading.Lock()
# The thresholds that were in force, once for each load under way.
_usual: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    with _lock:
        _usual.append(_usual[0] if _usual else gc.get_threshold())
        # 0 turns the collector off, and stays.
        gc.set_threshold(_usual[0][0] and max(_usual[0][0], _YOUNG_OBJECTS))
    try:
        yield
    finally:
        with _lock:
            usual = _usual.pop()
            if not _usual:
                gc.set_threshold(*usual)
