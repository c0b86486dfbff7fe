"""Ending on a signal, even as a container's first process, to which Linux delivers only the signals that it handles."""

import os
import signal


def end_on(number: signal.Signals) -> None:
    """From now on that signal ends the process at once."""
    signal.signal(number, _exit if os.getpid() == 1 else signal.SIG_DFL)


def _exit(number: int, frame: object) -> None:
    """With the code that a shell gives a process which that signal has killed."""
    os._exit(128 + number)
