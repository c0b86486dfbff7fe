"""The real server, with a gate in front of the runtime, so that a test decides how long a run or a load takes.

While the gate is closed, a batch that has an input starting with HOLD waits, and so does loading a model named "slow",
and building a plan for a tensor of that name. A file with SLOW in it waits too, and one with GREEDY in it runs out of
memory the first time that it is loaded. A model has one batch in flight, so that holding it holds the queue.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

HOLD, BREAK_DEVICE, EXHAUST_MEMORY = -1, -2, -3
SLOW, GREEDY = "this file is slow", "this file is greedy"


class Gate:
    def __init__(self, folder):
        self._closed, self._batches = Path(folder, "closed"), Path(folder, "batches")
        self._batches.touch()
        # Keyword arguments for `serve`.
        self.launch = {"program": [sys.executable, "-P", __file__], "env": {"GATE": folder}}

    @contextmanager
    def closed(self):
        self._batches.write_text("")
        self._closed.touch()
        try:
            yield
        finally:
            self._closed.unlink()

    @contextmanager
    def holding(self, *calls):
        """Each call waits at the gate throughout the block, and has ended after it. Gives their futures."""
        from tests.server.calls import eventually  # the server runs this file too, and cannot import the tests

        with ThreadPoolExecutor(len(calls)) as threads, self.closed():
            futures = [threads.submit(call) for call in calls]
            eventually(lambda: len(self.batches()) >= len(calls))
            yield futures

    def batches(self):
        """The first input element of each request, for each batch that has begun since the gate last closed."""
        return [json.loads(line) for line in self._batches.read_text().split("\n")[:-1]]

    def pass_through(self, values):
        with self._batches.open("a") as file:
            file.write(json.dumps(values) + "\n")
        while HOLD in values and self._closed.exists():
            time.sleep(0.005)


def marked(model, mark):
    """As a layer's name, the mark also survives conversion to a symbol."""
    model.graph.node[0].name = mark
    return model


def main():
    from inferloom import cli
    from inferloom.backends.cpu import backend
    from inferloom.backends.resident import on_host
    from inferloom.errors import DeviceError
    from inferloom.runtime import Engine
    from inferloom.runtime.plan import Plan
    from inferloom.runtime.plans import Plans

    gate, build, run = Gate(os.environ["GATE"]), Engine.__init__, Engine.run
    exhausted, backend._MOST_BATCHES = set(), int(os.environ.get("MOST_BATCHES", 1))

    def gated_build(engine, source, options, name, progress):
        content = Path(source).read_bytes() if Path(source).is_file() else b""
        if name == "slow" or SLOW.encode() in content:
            gate.pass_through([HOLD])
        if GREEDY.encode() in content and source not in exhausted:
            exhausted.add(source)
            raise MemoryError
        build(engine, source, options, name, progress)

    def gated_run(engine, requests):
        values = [
            next(on_host(each).flat[0].item() for each in request.feeds.values() if each.size) for request in requests
        ]
        gate.pass_through(values)
        if BREAK_DEVICE in values:
            raise DeviceError("the device fell off the bus")
        if EXHAUST_MEMORY in values:
            raise MemoryError
        run(engine, requests)

    def gated_plan(plans, key, *arguments, plan=Plans._build):
        if "slow" in key.outputs:
            gate.pass_through([HOLD])
        return plan(plans, key, *arguments)

    Engine.__init__, Engine.run, Plans._build = gated_build, gated_run, gated_plan
    # Behind the gate, any run may be long.
    Plan.shortcut = lambda plan, feeds: None
    cli.main()


if __name__ == "__main__":
    main()
