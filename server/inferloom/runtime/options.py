"""How a network is to be run, and which back ends this machine offers."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

import inferloom.backends.cpu
import inferloom.backends.reference  # noqa: F401
from inferloom.backends.base import BACKENDS, Backend, Settings
from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.passes.base import RULES
from inferloom.runtime.profiles import Profile
from inferloom_client.sessions import WeightsLoader

_PREFERENCE = ("cuda", "cpu", "reference")
_PRECISIONS = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class BackendReport:
    name: str
    available: bool
    # What it would run on, or why it is missing.
    detail: str


def survey_backends() -> list[BackendReport]:
    names = dict.fromkeys([*_PREFERENCE, *BACKENDS])
    absent = (False, "this release has no such back end")
    return [BackendReport(name, *(BACKENDS[name].survey() if name in BACKENDS else absent)) for name in names]


@dataclass(frozen=True)
class Options:
    """None means: every back end that is present, every core that the process may use, the user's cache folder."""

    backends: tuple[str, ...] | None = None
    precision: str = "fp32"
    threads: int | None = None
    cache_dir: Path | None = None
    max_layers: int = 1_000_000
    # How deep subgraphs and functions may lie inside each other.
    max_nesting: int = 32
    # The memory that one request, or the folding of one constant, may ask for. None is half of the machine's.
    max_request_bytes: int | None = None
    max_loop_iterations: int = 1_000_000
    # From patterns of layer names, as in a shell, to back ends. Of two that match the later counts, and a pin wins.
    hints: Mapping[str, str] = field(default_factory=dict)
    pins: Mapping[str, str] = field(default_factory=dict)
    disabled_rules: tuple[str, ...] = ()
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    # Where the weights come from instead of the model's own file.
    weights: WeightsLoader | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            raise InvalidArgumentError(f"precision is {self.precision!r}; expected one of {', '.join(_PRECISIONS)}")
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads > 0):
            raise InvalidArgumentError(f"threads is {self.threads!r}; expected a whole number from 1 up")
        for name in self.disabled_rules:
            if name not in RULES:
                raise InvalidArgumentError(f"no fusing rule is named {name!r}; expected some of {', '.join(RULES)}")
        if self.backends is None:
            return
        reports = {report.name: report for report in survey_backends()}
        for name in self.backends or [""]:
            if name not in reports:
                raise InvalidArgumentError(f"no back end is named {name!r}; expected some of {', '.join(reports)}")
            if not reports[name].available:
                raise UnsupportedError(f"the {name} back end is not available: {reports[name].detail}")

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or user_cache_path("inferloom")

    @property
    def request_bytes(self) -> int:
        return self.max_request_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

    @property
    def settings(self) -> Settings:
        return Settings(self.precision, self.threads, self.cache_folder, self.request_bytes, self.max_loop_iterations)

    def create_backends(self) -> list[Backend]:
        """New instances, the most preferred first."""
        present = (report.name for report in survey_backends() if report.available and report.name in _PREFERENCE)
        return [BACKENDS[name](self.settings) for name in dict.fromkeys(self.backends or present)]
