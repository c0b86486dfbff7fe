"""The choices that one run of the benchmarks shares between its sections."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import inferloom
from benchmarks import networks


@dataclass(frozen=True)
class Settings:
    networks: list[str]
    threads: list[int]
    rounds: int
    backends: list[str]
    cache_dir: Path
    has_peers: bool = True
    # A checkout of another release.
    baseline: Path | None = None

    @property
    def server_flags(self) -> tuple[object, ...]:
        return "--threads", max(self.threads), "--backends", ",".join(self.backends), "--cache-dir", self.cache_dir

    def load(self, name: str, threads: int, precision: str = "fp32") -> inferloom.Network:
        return inferloom.load(
            networks.path(name), backends=self.backends, precision=precision, threads=threads, cache_dir=self.cache_dir
        )
