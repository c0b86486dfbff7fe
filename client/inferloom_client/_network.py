"""A served network, with the names of one in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inferloom_client import _inference, codec
from inferloom_client._drivers import BlockingDriver
from inferloom_client._errors import InferloomError
from inferloom_client._remote_graph import Arrays, RemoteGraph, read_reply, write_request
from inferloom_client._remote_session import RemoteSession
from inferloom_client.descriptors import Description
from inferloom_client.layer_messages import read_layer, read_step, read_timing
from inferloom_client.layers import LayerGraph, LayerRecord
from inferloom_client.sessions import Session
from inferloom_client.steps import BackendReport, Fusion, Step, Timing
from inferloom_client.v1 import network_pb2 as messages

if TYPE_CHECKING:
    from inferloom_client._clients import Client


class ServedLoader(NamedTuple):
    """The server's weights loader, of which a client learns only the kind."""

    name: str


class _ServedGraph(RemoteGraph):
    """Asks each question in a call of its own, of the version and the graph that it first found."""

    def __init__(self, client: Client, model: str, version: int | None, timeout: float | None) -> None:
        super().__init__(model)
        self._client, self._timeout = client, timeout
        self.ref = messages.NetworkRef(model=model, version=version)
        self.inspected, _ = self.ask(messages.InspectRequest(), messages.InspectResponse)
        self.ref = self.inspected.network
        self._records = [read_layer(each) for each in self.inspected.layers]
        self.inspected.ClearField("layers")

    def records(self) -> Sequence[LayerRecord]:
        return self._records

    def ask(self, request: Any, reply_type: Any, inputs: Sequence[codec.Tensor] = ()) -> tuple[Any, Arrays]:
        request.network.CopyFrom(self.ref)
        buffer = write_request(self.name, request, "inputs", inputs)
        call = self._client._calls._ask(request.DESCRIPTOR.name.removesuffix("Request"), buffer, self._timeout)
        return read_reply(reply_type, BlockingDriver(self._client._connection).run(call))


class RemoteNetwork(LayerGraph):
    """One version of a served model. Any number of threads may use it at once.

    Its layers and steps are those that the server had when it was made.
    """

    def __init__(self, client: Client, model: str, version: int | None, timeout: float | None) -> None:
        self._graph = graph = _ServedGraph(client, model, version, timeout)
        super().__init__(model, graph)
        self._client, self._timeout = client, timeout
        self.version: int = graph.ref.version
        self.default_backend: str = graph.inspected.backends[0].name
        self.default_format: str = graph.inspected.default_format
        # None where the weights are the model's own.
        self.weights_loader = ServedLoader(kind) if (kind := graph.inspected.weights_loader) else None

    def backend(self, name: str) -> BackendReport:
        """One of the back ends that this network may use."""
        details = {each.name: each.detail for each in self._graph.inspected.backends}
        if name not in details:
            raise self._graph.refuse(f"it has no back end named {name!r}; it has {', '.join(details)}", True)
        return BackendReport(name, True, details[name])

    @property
    def steps(self) -> list[Step]:
        """What runs for a request, in order. The steps of both branches of an If are listed."""
        return [read_step(each) for each in self._graph.inspected.steps]

    @property
    def fusions(self) -> list[Fusion]:
        """Where each fusing rule fired, and why it did not where it nearly matched."""
        return [Fusion(each.rule, each.layer, each.fired, each.reason) for each in self._graph.inspected.fusions]

    def session(self) -> Session:
        """It holds a stream open until it is closed, and is lost if that stream breaks or a call times out."""
        return Session(self.name, RemoteSession(self._client._connection, self._graph.ref, self._timeout))

    def describe(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        formats: Mapping[str, str] | None = None,
        profile: str | None = None,
    ) -> Description:
        """The descriptors of the inputs and outputs, as concrete as input `shapes` or a `profile` make them."""
        return self._client.describe(self.name, shapes, formats, profile, version=self.version, timeout=self._timeout)

    def run(self, feeds: Mapping[str, object], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """Compute the declared outputs, or any tensors named in `outputs`."""
        return dict(self._client.infer(self.name, feeds, **self._options(outputs)))

    def run_batch(
        self, batch: Iterable[Mapping[str, object]], outputs: Sequence[str] | None = None
    ) -> list[dict[str, np.ndarray] | InferloomError]:
        """Send the requests together, for the server to batch. An entry is what `run` would return or raise."""
        entries = self._client.infer_stream(self.name, batch, **self._options(outputs))
        return [entry if isinstance(entry, InferloomError) else dict(entry) for entry in entries]

    def profile(self, feeds: Mapping[str, object], runs: int = 10) -> list[Timing]:
        """The median time of each step, on the server."""
        declared = {each.tensor_name: each for each in self.describe().inputs}
        inputs = _inference.prepare(self.name, feeds, declared, {}, {})
        reply, _ = self._graph.ask(messages.ProfileRequest(runs=runs), messages.ProfileResponse, inputs)
        return [read_timing(each) for each in reply.timings]

    def _options(self, outputs: Sequence[str] | None) -> dict[str, Any]:
        wanted = [outputs] if isinstance(outputs, str) else outputs
        return {"outputs": wanted, "version": self.version, "timeout": self._timeout}
