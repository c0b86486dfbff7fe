"""A server's registry: the in-process listings under the same names."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from inferloom_client._calls import Calls
from inferloom_client._connection import Connection
from inferloom_client._drivers import BlockingDriver
from inferloom_client._errors import invalid_argument
from inferloom_client.layers import LayerGraph
from inferloom_client.operators import OperatorInfo, Parameter
from inferloom_client.registry import (
    BackendInfo,
    Inputs,
    KernelInfo,
    PluginInfo,
    PrototypeInfo,
    RegistryEntry,
    StandInInfo,
    read_inputs,
)
from inferloom_client.v1 import registry_pb2 as messages

_RECORDS: dict[type, type] = {
    messages.RegisteredOperator: OperatorInfo,
    messages.RegisteredParameter: Parameter,
    messages.RegisteredKernel: KernelInfo,
    messages.RegisteredPrototype: PrototypeInfo,
    messages.RegisteredStandIn: StandInInfo,
    messages.RegisteredBackend: BackendInfo,
    messages.RegisteredPlugin: PluginInfo,
    messages.RegistryEntry: RegistryEntry,
}


def _read(value: Any) -> Any:
    """A message as the record with the same fields."""
    if isinstance(value, Message):
        return _RECORDS[type(value)](
            **{each.name: _read(getattr(value, each.name)) for each in value.DESCRIPTOR.fields}
        )
    return value if isinstance(value, str | bytes | int) else tuple(map(_read, value))


class RemoteRegistry:
    """It cannot add anything: code comes from the server's operator alone."""

    def __init__(self, connection: Connection, calls: Calls, timeout: float | None) -> None:
        self._connection, self._calls, self._timeout = connection, calls, timeout

    def operators(self) -> list[OperatorInfo]:
        return self._ask("ListOperators")

    def operator(self, name: str) -> OperatorInfo:
        """By its name or an alias."""
        return self._ask("GetOperator", name=name)

    def kernels(self, backend: str | None = None, format: str | None = None) -> list[KernelInfo]:
        """The operators that a back end has code of its own for, and the formats that the code reads in place."""
        return self._ask("ListKernels", backend=backend, format=format)

    def activations(self) -> list[RegistryEntry]:
        return self._ask("ListActivations")

    def fusing_rules(self) -> list[RegistryEntry]:
        return self._ask("ListFusingRules")

    def prototypes(self) -> list[PrototypeInfo]:
        return self._ask("ListPrototypes")

    def stand_ins(self) -> list[StandInInfo]:
        return self._ask("ListStandIns")

    def passes(self) -> list[RegistryEntry]:
        return self._ask("ListPasses")

    def backends(self) -> list[BackendInfo]:
        return self._ask("ListBackends")

    def weights_loaders(self) -> list[RegistryEntry]:
        return self._ask("ListWeightsLoaders")

    def plugins(self) -> list[PluginInfo]:
        return self._ask("ListPlugins")

    def is_compatible(self, prototype: str, network: LayerGraph | str, *, version: int | None = None) -> bool:
        """Whether there is such a prototype, and its validator accepts a network, or the model of that name."""
        if not isinstance(network, str):
            network, version = network.name, getattr(network, "version", version)
        return self._ask("CheckPrototype", prototype=prototype, model=network, version=version)

    def create(self, operator: str, inputs: Inputs, attributes: Mapping[str, Any] | None = None) -> bytes:
        """An ONNX file with one layer. `inputs` has a (type, shape) for each input, with -1 for any size."""
        try:
            described = [{"type": dtype.name, "shape": shape} for dtype, shape in read_inputs(inputs)]
            texts = {name: json.dumps(np.asarray(value).tolist()) for name, value in (attributes or {}).items()}
        except (TypeError, ValueError) as error:
            raise invalid_argument(str(error)) from None
        return self._ask("CreateLayer", operator=operator, inputs=described, attributes=texts)

    def _ask(self, method: str, **fields: Any) -> Any:
        request = getattr(messages, f"{method}Request")(**fields).SerializeToString()
        buffer = BlockingDriver(self._connection).run(self._calls._ask(method, request, self._timeout))
        reply = getattr(messages, f"{method}Response").FromString(buffer)
        found = _read(getattr(reply, reply.DESCRIPTOR.fields[0].name))
        return list(found) if isinstance(found, tuple) else found
