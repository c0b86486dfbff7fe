"""Starts `inferloom serve` as a real process, on free loopback ports, for the length of a `with` block."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from socket import create_server

from prometheus_client.parser import text_string_to_metric_families

INFERLOOM = (sys.executable, "-m", "inferloom")
# A server starts sooner without HTTP, so it has none unless its arguments hold these.
HTTP = ("--http-port", 0)

_READY = re.compile(r"Serving on (?:(unix:\S+)|\S+:(\d+)), with metrics at http://\S+:(\d+)/metrics")
_HTTP = re.compile(r"Serving HTTP at (https?)://\S+:(\d+)")
_START_TIMEOUT_SECONDS = 280
_OWN_SETTINGS = ("INFERLOOM_", "OTEL_", "AWS_", "AZURE_", "GOOGLE_")


@dataclass(frozen=True)
class Server:
    address: str
    metrics_url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text()

    def require_clean_log(self) -> None:
        log = self.log()
        assert (start := log.find("Traceback")) < 0, log[max(0, start - 500) : start + 5000]

    @cached_property
    def url(self) -> str | None:
        """None if it serves no HTTP."""
        return (found := _HTTP.search(self.log())) and f"{found[1]}://127.0.0.1:{found[2]}"

    @property
    def http_address(self) -> str:
        return self.url.partition("://")[2]

    def samples(self, *prefixes: str) -> list:
        """All, or those whose names start with one of `prefixes`. Parsing takes far longer than the scrape."""
        with urllib.request.urlopen(self.metrics_url, timeout=30) as reply:
            text = reply.read().decode()
        if prefixes:
            text = "".join(f"{line}\n" for line in text.split("\n") if line.startswith(prefixes))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        found = (each for each in self.samples(name) if each.name == name)
        return sum(each.value for each in found if labels.items() <= each.labels.items())


def environment(extra: Mapping[str, object] | None = None) -> dict[str, str]:
    """This process's environment with `extra` added, less the developer's own settings, tokens and cloud accounts."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "INFERLOOM_CACHE_DIR" or not name.startswith(_OWN_SETTINGS)
    }
    return kept | {name: str(value) for name, value in (extra or {}).items()}


@contextmanager
def serve(
    *args: object,
    env: Mapping[str, object] | None = None,
    program: Sequence[object] = INFERLOOM,
    cwd: Path | None = None,
) -> Iterator[Server]:
    """Run `inferloom serve *args` and wait until its sources are loaded. `env` is added to the environment."""
    with tempfile.NamedTemporaryFile(prefix="inferloom-", suffix=".log") as log:
        process = subprocess.Popen(
            [str(word) for word in (*program, "serve", "--port", 0, "--metrics-port", 0, *args)],
            env=environment({"INFERLOOM_NO_HTTP": HTTP[0] not in args, **(env or {})}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            socket, port, metrics_port = _wait_until_ready(process, Path(log.name))
            yield Server(
                socket or f"127.0.0.1:{port}", f"http://127.0.0.1:{metrics_port}/metrics", process, Path(log.name)
            )
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def free_port() -> int:
    """For a program that cannot pick one and say which."""
    with create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_ready(process: subprocess.Popen[bytes], log_file: Path) -> tuple[str, ...]:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if ready := _READY.search(log_file.read_text()):
            return ready.groups()
        time.sleep(0.02)
    raise RuntimeError(f"the server did not become ready (exit code {process.poll()}):\n{log_file.read_text()}")
