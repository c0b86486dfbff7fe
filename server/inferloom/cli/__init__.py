"""The `inferloom` command: arguments and wiring."""

import signal

from inferloom.cli.signals import end_on


def main() -> None:
    # The imports take a second or so, in which a container may already be told to stop.
    end_on(signal.SIGTERM)
    from inferloom.cli import commands

    commands.run()
