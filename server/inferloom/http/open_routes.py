"""The paths under /v2. But for inference, each is one call of the protocol's gRPC service, in JSON."""

import binascii
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec

from inferloom.errors import InvalidArgumentError, NotFoundError, UnavailableError
from inferloom.http.exchange import Exchange, read_json
from inferloom.http.messages import to_plain
from inferloom.http.open_requests import JSON_LENGTH, InferRequest, InferResponse, RestRequest
from inferloom.http.routes import Reply, Route
from inferloom.rpc.open.service import FILE_PARAMETER, OpenService
from inferloom.serving.inference import Inference
from inferloom_client.codec import Payload
from inferloom_client.v1 import open_inference_pb2 as messages

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Plain = dict[str, Any]


class IndexRequest(msgspec.Struct):
    ready: bool = False


class LoadRequest(msgspec.Struct):
    """Parameters: config, as text, and file:<version>/<name>, in base64."""

    parameters: dict[str, str] = {}


class RegisterRequest(msgspec.Struct):
    key: str
    byte_size: _Size
    offset: _Size = 0


def open_routes(service: OpenService, inference: Inference) -> list[Route]:
    async def infer(exchange: Exchange) -> Reply:
        request = RestRequest(service.regions, exchange)
        return request.as_reply(await inference.reply(request, exchange))

    call, model, versioned = partial(_bridge, service), "/v2/models/{model}", "/v2/models/{model}/versions/{version}"
    summary = f"Run a model. Binary tensors follow the JSON, whose length is then in the header {JSON_LENGTH}."
    routes = [
        Route("POST", f"{path}/infer", summary, infer, InferResponse, InferRequest) for path in (versioned, model)
    ]
    routes += [
        call("GET /v2", "ServerMetadata", "The server's version and extensions.", _with_binary),
        call("GET /v2/health/live", "ServerLive", "Whether the server works.", _health),
        call("GET /v2/health/ready", "ServerReady", "Whether it has loaded its models, and is not stopping.", _health),
        call("GET /v2/models/stats", "ModelStatistics", "Every model's counts and times."),
    ]
    for path in (versioned, model):
        routes += [
            call(f"GET {path}/ready", "ModelReady", "Whether a model is served.", _model_ready),
            call(f"GET {path}/config", "ModelConfig", "A model's configuration.", field="config"),
            call(f"GET {path}/stats", "ModelStatistics", "A model's counts and times."),
        ]
    routes += [call(f"GET {path}", "ModelMetadata", "A model's inputs and outputs.") for path in (versioned, model)]
    stored = "POST /v2/repository/models/{model}"
    routes += [
        call("POST /v2/repository/index", "RepositoryIndex", "The models.", field="models", body=IndexRequest),
        call(f"{stored}/load", "RepositoryModelLoad", "Load a model. Needs the manage scope.", body=LoadRequest),
        call(f"{stored}/unload", "RepositoryModelUnload", "Unload a model. Needs the manage scope."),
    ]
    for kind, adjective in (("System", "system"), ("Cuda", "CUDA")):
        root, name = f"/v2/{kind.lower()}sharedmemory", f"{kind}SharedMemory"
        body = RegisterRequest if kind == "System" else None
        for path in (root, f"{root}/region/{{region}}"):
            routes += [
                call(
                    f"GET {path}/status",
                    f"{name}Status",
                    f"Regions of {adjective} shared memory.",
                    _regions,
                    reply=list[_Plain],
                ),
                call(f"POST {path}/unregister", f"{name}Unregister", f"Release {adjective} shared memory."),
            ]
        routes.append(call(f"POST {path}/register", f"{name}Register", f"Name {adjective} shared memory.", body=body))
    return routes


def _bridge(
    service: OpenService,
    place: str,
    name: str,
    summary: str,
    finish: Callable[[_Plain], Any] = lambda plain: plain,
    field: str | None = None,
    body: Any = None,
    reply: Any = None,
) -> Route:
    """The reply is what `finish` makes of the call's, or of one `field` of that. `reply` is its type, if another."""
    (require, answer), (method, path) = service.calls[name], place.split()
    request_type, reply_type = (getattr(messages, name + side, None) for side in ("Request", "Response"))
    assert request_type

    def read(parameters: Mapping[str, str], content: Payload) -> Any:
        fields = msgspec.structs.asdict(read_json(content or b"{}", body)) if body else {}
        if body is LoadRequest:
            fields["parameters"] = {key: _load_parameter(key, text) for key, text in fields["parameters"].items()}
        named = "model_name" if "model_name" in request_type.DESCRIPTOR.fields_by_name else "name"
        return request_type(**fields, **{key if key == "version" else named: text for key, text in parameters.items()})

    async def handle(exchange: Exchange) -> Reply:
        if require:
            require(exchange.credentials)
        limit, reading = None if body is LoadRequest else "max_json_bytes", partial(read, exchange.parameters)
        plain = to_plain(await answer(await exchange.receive(reading, limit) if body else reading(b"")))
        return Reply(msgspec.json.encode(finish(plain[field] if field else plain)))

    described = reply_type and (reply_type.DESCRIPTOR.fields_by_name[field] if field else reply_type.DESCRIPTOR)
    return Route(method, path, summary, handle, reply or described or _Plain, body, needs_token=require is not None)


def _load_parameter(key: str, text: str) -> _Plain:
    if not key.startswith(FILE_PARAMETER):
        return {"string_param": text}
    try:
        return {"bytes_param": binascii.a2b_base64(text)}
    except ValueError:
        raise InvalidArgumentError(f"parameter {key!r} is not base64") from None


def _with_binary(metadata: _Plain) -> _Plain:
    return metadata | {"extensions": [*metadata["extensions"], "binary_tensor_data"]}


def _health(answer: _Plain) -> _Plain:
    ((question, is_so),) = answer.items()
    if not is_so:
        raise UnavailableError(f"the server is not {question}")
    return answer


def _model_ready(answer: _Plain) -> _Plain:
    if not answer["ready"]:
        raise NotFoundError("that model or version is not served")
    return answer


def _regions(answer: _Plain) -> list[_Plain]:
    return list(answer.get("regions", {}).values())
