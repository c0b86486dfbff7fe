"""What a back end is: it says which layers it takes, and turns a run of them into a stage."""

from __future__ import annotations

import ctypes
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.resident import Resident, Storage
from inferloom.errors import Error, ResourceExhaustedError
from inferloom.graph.facts import Fact
from inferloom.graph.sizes import Known
from inferloom.registry import Table
from inferloom_client.steps import Step, Timing

__all__ = ["BACKENDS", "Backend", "Cancellation", "Frame", "Progress", "Settings", "Stage", "Step", "Timing"]

# Called with what is being done, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]
# A shape and a type.
Form = tuple[tuple[int, ...], np.dtype]


class Cancellation(ctypes.Union):
    """A flag that any thread may raise, and that native code reads between steps as a whole word."""

    __slots__ = ()
    _fields_ = (("is_cancelled", ctypes.c_bool), ("_word", ctypes.c_int64))
    is_cancelled: bool

    def cancel(self) -> None:
        self.is_cancelled = True

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


class Frame:
    """One request on its way through a plan. No stage runs for a frame that has an error."""

    __slots__ = ("cancellation", "carried", "error", "form", "sizes", "tensors", "timings")

    def __init__(
        self, tensors: dict[str, Any], cancellation: Cancellation, carried: Collection[str] = (), form: object = None
    ) -> None:
        self.tensors = tensors
        # Unless it is None, frames that share it start with the same types and shapes.
        self.form = form
        self.sizes: Known = {}
        self.cancellation = cancellation
        # The outputs that a later run will be fed. They may be left resident, and with room to grow.
        self.carried = carried
        self.error: Error | None = None
        # A list here asks for a profile. Such a frame runs alone.
        self.timings: list[Timing] | None = None

    def fail(self, error: Error | MemoryError) -> None:
        self.error = error if isinstance(error, Error) else ResourceExhaustedError(f"out of memory: {error}")


class Shortcut(NamedTuple):
    """A brief run whose every address is settled beforehand. Binding a request would take longer than its kernels do.

    Whoever holds `turn` fills `inputs`, calls `run`, and copies `outputs` if that is true. If not, an ordinary run
    tells what has failed. The shortcuts of a network share their memory.
    """

    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]
    run: Callable[[], bool]
    turn: threading.Lock
    # All else that its addresses point to.
    kept: object


class Stage(ABC):
    """A part of a plan whose sizes are all known when it starts.

    `run` is thread-safe. It reads `inputs` from each frame, and either adds `outputs` or sets that frame's error.
    """

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    # Whether each output is a new array of exactly the shape that its fact gives.
    is_exact: ClassVar[bool] = False
    # Whether any of it is computed on a GPU.
    is_on_gpu = False
    # Whether its inputs may be `Resident`, as well as arrays. Only then may its outputs be.
    takes_resident: ClassVar[bool] = False
    # Whether it is one layer on text, in Python, whose shapes follow from those of its inputs.
    is_on_text = False
    # Set by its plan: the outputs that the host is not known to need.
    resident: frozenset[str] = frozenset()

    @property
    def weights(self) -> list[np.ndarray]:
        """The arrays that it keeps for itself."""
        return []

    def shortcut(self, frame: Frame, fed: Mapping[str, Form]) -> Shortcut | None:
        """For requests like `frame`, if they are sure to take about 0.1 ms at most. Only what is `fed` may differ."""
        return None

    def in_place(self, tensors: Mapping[str, np.ndarray]) -> Callable[[], bool]:
        """For a stage that `is_on_text`: its part in a shortcut, which reads and fills these very arrays."""
        raise NotImplementedError

    def allocate(self, dtype: np.dtype, shape: tuple[int, ...], beside: Resident | None) -> Storage:
        """Memory that its kernels reach, on the device of another tensor. Only a compiled stage has any."""
        raise NotImplementedError

    @abstractmethod
    def run(self, frames: Sequence[Frame]) -> None: ...

    def __reduce__(self) -> Any:
        """A stage that can be kept in a stored plan overrides this."""
        raise pickle.PicklingError(f"{type(self).__name__} cannot be stored")

    def run_timed(self, frame: Frame) -> None:
        """Run, and add to the frame's timings. A stage that cannot time its steps one by one counts as one step."""
        read = sum(getattr(frame.tensors[name], "nbytes", 0) for name in self.inputs)
        start = time.perf_counter()
        self.run([frame])
        seconds = time.perf_counter() - start
        if self.steps and frame.timings is not None:
            layers = tuple(dict.fromkeys(name for step in self.steps for name in step.layers))
            kernel = self.steps[0].kernel if len(self.steps) == 1 else f"{len(self.steps)} steps"
            written = sum(getattr(frame.tensors.get(name), "nbytes", 0) for name in self.outputs)
            frame.timings.append(Timing(Step(self.steps[0].backend, layers, kernel), seconds, 0, read + written))


@dataclass(frozen=True)
class Settings:
    precision: str
    threads: int | None
    cache_dir: Path
    max_request_bytes: int
    max_loop_iterations: int
    devices: tuple[int, ...] = (0,)
    # A GPU architecture to compile for, such as sm_90, in place of any device.
    architecture: str | None = None


class Backend(ABC):
    """One instance serves all the plans of one network, so that they share weights."""

    name: ClassVar[str]
    # A back end that compiles is given optimised graphs and whole runs of layers; another, one layer at a time.
    compiles: ClassVar[bool]
    # Whether it is given whole runs though it does not compile.
    takes_runs: ClassVar[bool] = False
    # Whether it compiles If, Loop and Scan into the stage round them, where their sizes allow that.
    branches: ClassVar[bool] = False
    # How many batches it can usefully run at once.
    concurrency = 1

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @staticmethod
    @abstractmethod
    def survey() -> tuple[bool, str]:
        """Whether it can run on this machine, and on what or why not."""

    @property
    def fingerprint(self) -> str | None:
        """All that its refusals and stages depend on, beyond the options. None keeps its plans from being stored."""
        return None

    @abstractmethod
    def refusal(self, node: ir.Node) -> str | None:
        """Why it cannot run this node with these types and attributes, or None if it can."""

    @property
    def cache_type(self) -> np.dtype:
        """What it keeps a decoder's keys and values in."""
        return np.dtype(np.float32)

    def advise(self, node: ir.Node) -> list[Fact] | None:
        """What it knows of the results of an operator that has no definition here."""
        return None

    @abstractmethod
    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        """A stage that computes `outputs` from whatever `nodes` read but do not make."""


BACKENDS: Table[type[Backend]] = Table("back end")
