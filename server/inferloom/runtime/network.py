"""The in-process interface: `load` and the `Network` that it returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from inferloom.backends.base import Step
from inferloom.errors import Error, InvalidArgumentError
from inferloom.graph.reader import Source
from inferloom.runtime.engine import Engine, Request
from inferloom.runtime.options import Options
from inferloom_client.arrays import to_array
from inferloom_client.descriptors import Description


def load(
    source: Source,
    *,
    backends: Sequence[str] | str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> "Network":
    """Read an ONNX model from a path, bytes or a ModelProto, and compile it for this machine.

    Each layer runs on the first of `backends` that supports it; by default they are all those present, fastest first.
    `threads` limits the cores that one run uses. Compiled kernels are kept in `cache_dir`.
    """
    if isinstance(backends, str):
        backends = None if backends == "auto" else [name.strip() for name in backends.split(",")]
    folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
    options = Options(None if backends is None else tuple(backends), precision, threads, folder)
    return Network(Engine(source, options, Path(source).name if isinstance(source, str | os.PathLike) else None))


class Network:
    """A loaded network. It never changes, and any number of threads may use it at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def steps(self) -> list[Step]:
        """What runs for a request, in order. The steps of both branches of an If are listed."""
        return self._engine.steps

    def describe(
        self, shapes: Mapping[str, Sequence[int]] | None = None, formats: Mapping[str, str] | None = None
    ) -> Description:
        """The descriptors of the inputs and outputs, as concrete as the given input `shapes` make them."""
        return self._engine.describe(shapes, formats)

    def run(self, feeds: Mapping[str, object], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Compute the declared outputs, or any tensors named in `outputs`. The results are the caller's to keep."""
        request = self._request(feeds, outputs)
        self._engine.run([request])
        if request.error:
            raise request.error
        return request.results

    def run_batch(
        self, batch: Iterable[Mapping[str, object]], outputs: Sequence[str] | None = None
    ) -> list[dict[str, np.ndarray] | Error]:
        """Run requests of any shapes in one pass. An entry is what `run` would return, or the error it would raise."""
        entries: list[Request | Error] = []
        for feeds in batch:
            try:
                entries.append(self._request(feeds, outputs))
            except Error as error:
                entries.append(error)
        self._engine.run([entry for entry in entries if isinstance(entry, Request)])
        return [entry if isinstance(entry, Error) else entry.error or entry.results for entry in entries]

    def _request(self, feeds: Mapping[str, object], outputs: Sequence[str] | None) -> Request:
        expected, arrays = self._engine.signature.inputs, {}
        if not isinstance(feeds, Mapping):
            with self._engine.naming_errors():
                raise InvalidArgumentError(f"inputs are a dict of arrays by name, not a {type(feeds).__name__}")
        for name, value in feeds.items():
            try:
                arrays[name] = to_array(value, expected[name].dtype if name in expected else None)
            except ValueError as reason:
                with self._engine.naming_errors():
                    raise InvalidArgumentError(f"input {name!r}: {reason}") from None
        return self._engine.request(arrays, [outputs] if isinstance(outputs, str) else outputs)
