"""Measurements that need a process of their own, because they are of loading or of memory."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def in_new_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def resident_bytes(field: str = "VmRSS") -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def peak_growth(work: Callable[[], object]) -> int:
    """How far resident memory rises during `work`."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    work()
    return resident_bytes("VmHWM") - before
