"""Compiles on several cores. llvmlite lets one thread into LLVM at a time, so the others are processes.

They start when enough is waiting, and end when nothing is. Whoever needs a result compiles too, in its own process, so
a small network starts none, and nothing is lost if they cannot start or are killed.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import llvmlite

from inferloom.backends.cpu import codegen
from inferloom.backends.cpu.codegen import Processor
from inferloom.cgroup import usable_cores

# Source that takes LLVM about as long as a process takes to start.
_BYTES_PER_PROCESS = 60_000
# Each takes about 100 MB while it works.
_MOST_PROCESSES = 8
_IDLE_SECONDS = 1.0


class Compilation:
    """`code` is None until it is done."""

    def __init__(self, source: str, processor: Processor, code: bytes | None = None) -> None:
        self.source, self.processor, self.code = source, processor, code


class CompileQueue:
    """Thread-safe."""

    def __init__(self, most_processes: int) -> None:
        self._most_processes = most_processes
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def submit(self, compilation: Compilation) -> None:
        with self._changed:
            self._waiting.append(compilation)
            backlog = sum(len(each.source) for each in self._waiting)
            if self._processes < min(backlog // _BYTES_PER_PROCESS, self._most_processes):
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._feed, name="inferloom-compile", daemon=True).start()
                    self._processes += 1
            self._changed.notify_all()

    def finish(self, compilations: Iterable[Compilation]) -> bool:
        """Does one of them, or waits for one. False once all are done."""
        with self._changed:
            if not (undone := [each for each in compilations if each.code is None]):
                return False
            if not (free := [each for each in undone if each not in self._running]):
                self._changed.wait()
                return True
            compilation = self._take(free)
        try:
            compilation.code = codegen.generate(compilation.source, compilation.processor)
        finally:
            self._release(compilation)
        return True

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Compilation] = []
        self._running: set[Compilation] = set()
        self._processes = 0

    def withdraw(self, compilations: Iterable[Compilation]) -> None:
        with self._changed:
            unwanted = set(compilations)
            self._waiting = [each for each in self._waiting if each not in unwanted]

    def _take(self, among: list[Compilation]) -> Compilation:
        """The longest first, so that all cores end together."""
        self.withdraw([compilation := max(among, key=lambda each: len(each.source))])
        self._running.add(compilation)
        return compilation

    def _release(self, compilation: Compilation) -> None:
        with self._changed:
            self._running.remove(compilation)
            self._changed.notify_all()

    def _feed(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), _start_process() as process:
                assert process.stdin and process.stdout
                try:
                    while compilation := self._next():
                        try:
                            process.stdin.write(pickle.dumps((compilation.source, *compilation.processor)))
                            process.stdin.flush()
                            compilation.code = pickle.load(process.stdout)
                        finally:
                            self._release(compilation)
                finally:
                    # A forked child may hold the pipe open.
                    process.kill()
        finally:
            with self._changed:
                self._processes -= 1

    def _next(self) -> Compilation | None:
        with self._changed:
            return self._take(self._waiting) if self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS) else None


def _start_process() -> subprocess.Popen[bytes]:
    """In a session of its own, where a terminal's Ctrl-C does not reach it."""
    return subprocess.Popen(
        [sys.executable, "-S", "-P", codegen.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
        start_new_session=True,
    )


QUEUE = CompileQueue(min(usable_cores() - 1, _MOST_PROCESSES))
