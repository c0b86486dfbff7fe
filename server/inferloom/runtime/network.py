"""The in-process interface: `load` and the `Network` that it returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferloom.backends.base import Step
from inferloom.errors import Error, InvalidArgumentError
from inferloom.graph.reader import Source
from inferloom.runtime.engine import Engine
from inferloom.runtime.loaders import Checkpoint
from inferloom.runtime.options import BackendReport, Options
from inferloom.runtime.profiles import read_profiles
from inferloom.runtime.profiling import profile
from inferloom.runtime.requests import Request
from inferloom.runtime.session import LocalSession
from inferloom_client.descriptors import Description
from inferloom_client.layers import LayerGraph
from inferloom_client.sessions import Session, WeightsLoader
from inferloom_client.steps import Fusion, Timing


def load(
    source: Source,
    *,
    backends: Sequence[str] | str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    devices: Sequence[int] | None = None,
    hints: Mapping[str, str] | None = None,
    pins: Mapping[str, str] | None = None,
    disabled_rules: Sequence[str] = (),
    profiles: Mapping[str, Mapping[str, Any]] | None = None,
    weights: str | os.PathLike[str] | WeightsLoader | None = None,
) -> "Network":
    """Read an ONNX model from a path, bytes or a ModelProto, and compile it for this machine.

    Each layer runs on the first of `backends` that supports it; by default they are all those present, fastest first.
    `threads` limits the cores that one run uses. Compiled kernels are kept in `cache_dir`. Each GPU in `devices` holds
    a replica, and runs from different threads are spread over them.

    `hints` and `pins` map patterns of layer names to back ends. `profiles` gives, by name, the min, opt and max shape
    of inputs. `weights` is a checkpoint's path, or any weights loader.
    """
    if isinstance(backends, str):
        backends = None if backends == "auto" else [name.strip() for name in backends.split(",")]
    folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
    options = Options(
        None if backends is None else tuple(backends),
        precision,
        threads,
        folder,
        devices=None if devices is None else tuple(devices),
        hints=hints or {},
        pins=pins or {},
        disabled_rules=(disabled_rules,) if isinstance(disabled_rules, str) else tuple(disabled_rules),
        profiles=read_profiles(profiles or {}),
        weights=Checkpoint(weights) if isinstance(weights, str | os.PathLike) else weights,
    )
    return Network(Engine(source, options, Path(source).name if isinstance(source, str | os.PathLike) else None))


class Network(LayerGraph):
    """A loaded network. It never changes, and any number of threads may use it at once."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.name or engine.model.graph.name or "", engine.view)
        self._engine = engine
        self.default_backend: str = engine.preferences[0].name
        self.default_format = "LINEAR"
        # None where the weights are the model's own.
        self.weights_loader = engine.options.weights

    def backend(self, name: str) -> BackendReport:
        """One of the back ends that this network may use."""
        self._engine.view.check_backend(name)
        chosen = next(backend for backend in self._engine.preferences if backend.name == name)
        return BackendReport(name, *chosen.survey())

    def session(self) -> Session:
        return Session(self.name, LocalSession(self._engine))

    @property
    def fusions(self) -> list[Fusion]:
        """Where each fusing rule fired, and why it did not where it nearly matched."""
        return self._engine.fusions

    def profile(self, feeds: Mapping[str, object], runs: int = 10) -> list[Timing]:
        """The median time of each step."""
        return profile(self._engine, self._convert(feeds), runs)

    @property
    def steps(self) -> list[Step]:
        """What runs for a request, in order. The steps of both branches of an If are listed."""
        return self._engine.steps

    def describe(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        formats: Mapping[str, str] | None = None,
        profile: str | None = None,
    ) -> Description:
        """The descriptors of the inputs and outputs, as concrete as input `shapes` or a `profile` make them."""
        return self._engine.describe(shapes, formats, profile)

    def run(self, feeds: Mapping[str, object], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Compute the declared outputs, or any tensors named in `outputs`. The results are the caller's to keep."""
        arrays, names = self._convert(feeds), [outputs] if isinstance(outputs, str) else outputs
        if results := self._engine.shortcuts.run(arrays, names):
            return results
        request = self._engine.request(arrays, names)
        self._engine.run([request])
        if request.error:
            raise request.error
        return request.results

    def run_batch(
        self, batch: Iterable[Mapping[str, object]], outputs: Sequence[str] | None = None
    ) -> list[dict[str, np.ndarray] | Error]:
        """Run requests of any shapes in one pass. An entry is what `run` would return, or the error it would raise."""
        names = [outputs] if isinstance(outputs, str) else outputs
        entries: list[Request | Error] = []
        for feeds in batch:
            try:
                entries.append(self._engine.request(self._convert(feeds), names))
            except Error as error:
                entries.append(error)
        self._engine.run([entry for entry in entries if isinstance(entry, Request)])
        return [entry if isinstance(entry, Error) else entry.error or entry.results for entry in entries]

    def _convert(self, feeds: Mapping[str, object]) -> dict[str, np.ndarray]:
        signature = self._engine.signature
        if type(feeds) is dict and signature.is_converted(feeds):
            return feeds
        with self._engine.naming_errors():
            if not isinstance(feeds, Mapping):
                raise InvalidArgumentError(f"inputs are a dict of arrays by name, not a {type(feeds).__name__}")
            return {name: signature.convert(name, value) for name, value in feeds.items()}
