"""A grpc.aio server that does nothing, which shows what gRPC itself costs in Python.

It repeats another server's first reply to an inference, and passes every other call on.
Usage: python -m benchmarks.empty_server ADDRESS OTHER_ADDRESS
"""

import sys

import grpc
import uvloop

from inferloom_client.v1 import open_inference_pb2


def repeating(other: grpc.aio.Channel, method: str) -> grpc.RpcMethodHandler:
    reply: bytes | None = None

    async def answer(request: bytes, context: object) -> bytes | None:
        nonlocal reply
        if reply is None or not method.endswith("/ModelInfer"):
            reply = await other.unary_unary(method)(request)
        return reply

    return grpc.unary_unary_rpc_method_handler(answer)


async def serve(address: str, other_address: str) -> None:
    (service,) = open_inference_pb2.DESCRIPTOR.services_by_name.values()
    server, other = grpc.aio.server(), grpc.aio.insecure_channel(other_address)
    handlers = {each.name: repeating(other, f"/{service.full_name}/{each.name}") for each in service.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
