"""inferloom.v1.RegistryService: the registry's listings and creation by name. No call here adds anything to it."""

import asyncio
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import json_format

from inferloom.errors import InvalidArgumentError
from inferloom.plugins import registry
from inferloom.rpc.callers import credentials_of
from inferloom.rpc.reading import parse, version_of
from inferloom.rpc.status import Context, answering_errors
from inferloom.runtime.network import Network
from inferloom.serving.access import Access
from inferloom.serving.repository import Repository
from inferloom_client.v1 import registry_pb2 as messages

_SERVICE = messages.DESCRIPTOR.services_by_name["RegistryService"]


def _create(request: messages.CreateLayerRequest) -> bytes:
    try:
        attributes = {name: json.loads(text) for name, text in request.attributes.items()}
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"an attribute is not JSON: {error}") from None
    return registry.create(request.operator, [(each.type, each.shape) for each in request.inputs], attributes)


# Each gives the one field of its call's response.
_ANSWERS: dict[str, Callable[[Any], Any]] = {
    "ListOperators": lambda request: registry.operators(),
    "GetOperator": lambda request: registry.operator(request.name),
    "ListKernels": lambda request: registry.kernels(request.backend or None, request.format or None),
    "ListActivations": lambda request: registry.activations(),
    "ListFusingRules": lambda request: registry.fusing_rules(),
    "ListPrototypes": lambda request: registry.prototypes(),
    "ListStandIns": lambda request: registry.stand_ins(),
    "ListPasses": lambda request: registry.passes(),
    "ListBackends": lambda request: registry.backends(),
    "ListWeightsLoaders": lambda request: registry.weights_loaders(),
    "ListPlugins": lambda request: registry.plugins(),
}


class RegistryService:
    name = _SERVICE.full_name

    def __init__(self, repository: Repository, access: Access) -> None:
        self._repository, self._access = repository, access

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        calls = {name: self._listing(name) for name in _ANSWERS}
        calls |= {"CheckPrototype": self._check_prototype, "CreateLayer": self._create_layer}
        return {name: grpc.unary_unary_rpc_method_handler(answering_errors(call)) for name, call in calls.items()}

    def _listing(self, method: str) -> Callable[[bytes, Context], Any]:
        request_type, response_type = (getattr(messages, f"{method}{side}") for side in ("Request", "Response"))
        (field,) = response_type.DESCRIPTOR.fields

        def answer(buffer: bytes) -> bytes:
            found = _ANSWERS[method](parse(request_type, buffer))
            plain = json.loads(json.dumps({field.name: found}, default=dataclasses.asdict))
            return json_format.ParseDict(plain, response_type()).SerializeToString()

        async def call(buffer: bytes, context: Context) -> bytes:
            self._access.require_use(credentials_of(context))
            return await asyncio.to_thread(answer, buffer)

        return call

    async def _check_prototype(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_use(credentials_of(context))
        request = parse(messages.CheckPrototypeRequest, buffer)
        model = await self._repository.find(request.model, version_of(request))
        compatible = await asyncio.to_thread(registry.is_compatible, request.prototype, Network(model.engine))
        return messages.CheckPrototypeResponse(compatible=compatible).SerializeToString()

    async def _create_layer(self, buffer: bytes, context: Context) -> bytes:
        self._access.require_manage(credentials_of(context), "creating a layer")
        model = await asyncio.to_thread(_create, parse(messages.CreateLayerRequest, buffer))
        return messages.CreateLayerResponse(model=model).SerializeToString()
