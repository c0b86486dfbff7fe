"""Runs in an environment that has kserve: `call ADDRESS URL IMAGE.json`, or `check` with a runtime on stdin."""

import asyncio
import json
import re
import sys
from pathlib import Path

import kserve
import kubernetes.client
import numpy as np


async def read(infer, image):
    """The digit, once for each form of a tensor."""
    digits = []
    for raw in (True, False):
        tensor = kserve.InferInput("image", list(image.shape), "FP32")
        tensor.set_data_from_numpy(image, binary_data=raw)
        reply = await infer(
            kserve.InferRequest("digits", [tensor], request_id="one", parameters={"binary_data_output": raw})
        )
        assert reply.id == "one"
        digits.append(int(reply.outputs[0].as_numpy().argmax()))
    return digits


async def call(address, url, file):
    import inferloom_client.v1.open_inference_pb2  # noqa: F401  It must load beside kserve's own copy.

    image, digits = np.array(json.loads(Path(file).read_text())["image"], np.float32), []
    async with kserve.InferenceGRPCClient(address) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        assert await client.is_model_ready("digits") and not await client.is_model_ready("absent")
        digits += await read(client.infer, image)
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "digits") and not await client.is_model_ready(url, "absent")
        digits += await read(lambda request: client.infer(url, request, "digits"), image)
    print(digits)


def check(value, kind):
    """Against the classes that KServe and Kubernetes generate from their schemas."""
    if inner := re.fullmatch(r"(?i)list\[(.*)\]", kind):
        assert isinstance(value, list), value
        for item in value:
            check(item, inner[1])
    elif model := getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind, None):
        fields = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, item in value.items():
            check(item, fields[key])
    else:
        assert kind.lower().startswith(type(value).__name__), (value, kind)


if sys.argv[1] == "call":
    asyncio.run(call(*sys.argv[2:]))
else:
    check(json.load(sys.stdin), "V1alpha1ServingRuntime")
