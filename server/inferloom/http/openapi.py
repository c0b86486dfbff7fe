"""/openapi.json, which is made from the routes and from the types that check their bodies."""

import functools
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from inferloom.http.exchange import Exchange
from inferloom.http.failures import failure_type
from inferloom.http.messages import schema_of
from inferloom.http.routes import EVENTS, JSON, PARAMETER, Reply, Route

_REFERENCE = "#/components/schemas/{name}"


def with_description(routes: Sequence[Route]) -> list[Route]:
    """`routes`, and one that describes them all."""

    @functools.cache
    def document() -> bytes:
        return msgspec.json.encode(_describe(described))

    async def handle(exchange: Exchange) -> Reply:
        return Reply(document())

    described = [*routes, Route("GET", "/openapi.json", "This description.", handle, dict, needs_token=False)]
    return described


def _describe(routes: Sequence[Route]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    components: dict[str, Any] = {}

    def content(kind: Any) -> dict[str, Any]:
        if (schema := schema_of(kind)) is None:
            (schema,), named = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
            components.update(named)
        return {"content": {JSON: {"schema": schema}}}

    for route in routes:
        operation = paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": "_".join(re.findall(r"\w+", route.method.lower() + route.path)),
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in PARAMETER.findall(route.path)
            ],
            "responses": {
                "200": {"description": "The answer.", **content(route.reply)},
                "default": {"description": "Why there is none.", **content(failure_type(route.path))},
            },
            "security": [{"token": []}, {}] if route.needs_token else [],
        }
        if route.may_stream:
            answers: Any = operation["responses"]
            answers["200"]["content"][EVENTS] = answers["200"]["content"][JSON]
        if route.request:
            operation["requestBody"] = {"required": True, **content(route.request)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "inferloom", "version": version("inferloom")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
