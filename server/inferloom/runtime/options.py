"""How a network is to be run, and which back ends this machine offers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import inferloom.backends.cpu
import inferloom.backends.cuda
import inferloom.backends.reference  # noqa: F401
from inferloom.backends.base import BACKENDS, Backend, Settings
from inferloom.cgroup import memory_limit
from inferloom.errors import InvalidArgumentError, UnsupportedError
from inferloom.passes.base import RULES
from inferloom.registry import import_installed_plugins
from inferloom.runtime.profiles import Profile
from inferloom_client.sessions import WeightsLoader
from inferloom_client.steps import BackendReport

_PREFERENCE = ("cuda", "cpu", "reference")
# Where no back ends are named, it is added for a network that cannot do without.
LAST_RESORT = "onnxruntime"
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def survey_backends() -> list[BackendReport]:
    import_installed_plugins()
    return [BackendReport(name, *BACKENDS[name].survey()) for name in _names()]


def user_cache() -> Path:
    # A program that names its own folder then runs on a host that has only the libraries which compute.
    from platformdirs import user_cache_path

    return user_cache_path("inferloom")


def _names() -> list[str]:
    return list(dict.fromkeys([*_PREFERENCE, *BACKENDS]))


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
    # The memory that one request, or the folding of one constant, may ask for. None is half of the process's limit.
    max_request_bytes: int | None = None
    max_loop_iterations: int = 1_000_000
    # From patterns of layer names, as in a shell, to back ends. Of two that match the later counts, and a pin wins.
    hints: Mapping[str, str] = field(default_factory=dict)
    pins: Mapping[str, str] = field(default_factory=dict)
    disabled_rules: tuple[str, ...] = ()
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    # Where the weights come from instead of the model's own file.
    weights: WeightsLoader | None = None
    # The GPUs that each hold a replica. None is the first, if there is one.
    devices: tuple[int, ...] | None = None
    # A GPU architecture, such as sm_90, to compile for with no GPU. Such a network does not run.
    architecture: str | None = None

    def __post_init__(self) -> None:
        import_installed_plugins()
        if self.precision not in _PRECISIONS:
            raise InvalidArgumentError(f"precision is {self.precision!r}; expected one of {', '.join(_PRECISIONS)}")
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads > 0):
            raise InvalidArgumentError(f"threads is {self.threads!r}; expected a whole number from 1 up")
        for name in self.disabled_rules:
            if name not in RULES:
                raise InvalidArgumentError(f"no fusing rule is named {name!r}; expected some of {', '.join(RULES)}")
        if self.devices is not None and not _are_device_numbers(self.devices):
            raise InvalidArgumentError(f"devices is {self.devices!r}; expected different GPUs' numbers, such as 0,1")
        if self.architecture and "cuda" not in (self.backends or _PREFERENCE):
            raise InvalidArgumentError(f"the architecture is {self.architecture}, but cuda is not among the back ends")
        wanted = ["cuda"] * bool(self.devices) if self.backends is None else self.backends or [""]
        for name in wanted:
            if name not in BACKENDS:
                raise InvalidArgumentError(f"no back end is named {name!r}; expected some of {', '.join(_names())}")
            if not self._has(name):
                raise UnsupportedError(f"the {name} back end is not available: {BACKENDS[name].survey()[1]}")

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or user_cache()

    @property
    def request_bytes(self) -> int:
        return self.max_request_bytes or memory_limit() // 2

    @property
    def settings(self) -> Settings:
        limits = (self.request_bytes, self.max_loop_iterations)
        return Settings(
            self.precision, self.threads, self.cache_folder, *limits, self.devices or (0,), self.architecture
        )

    def create_backends(self) -> list[Backend]:
        """New instances, the most preferred first."""
        return [
            BACKENDS[name](self.settings) for name in dict.fromkeys(self.backends or filter(self._has, _PREFERENCE))
        ]

    def last_resort(self, refusal: UnsupportedError) -> Backend:
        """For layers that the others refuse. If it may not be used, this raises the refusal, with the way out."""
        if self.backends is not None:
            raise refusal
        is_present, reason = BACKENDS[LAST_RESORT].survey()
        if not is_present:
            raise UnsupportedError(f"{refusal}\nThe {LAST_RESORT} back end may run them, but {reason}")
        return BACKENDS[LAST_RESORT](self.settings)

    def _has(self, backend: str) -> bool:
        return (backend == "cuda" and self.architecture is not None) or BACKENDS[backend].survey()[0]


def _are_device_numbers(devices: tuple[int, ...]) -> bool:
    return all(type(number) is int and number >= 0 for number in devices) and 0 < len(devices) == len(set(devices))
