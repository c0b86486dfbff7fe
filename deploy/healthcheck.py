"""The image's health check: succeeds if the server beside it is serving. It speaks no TLS."""

import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

address = f"127.0.0.1:{os.environ.get('INFERLOOM_PORT', 8001)}"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=4).status
    except grpc.RpcError as error:
        sys.exit(f"{address}: {error.details()}")
if status != HealthCheckResponse.SERVING:
    sys.exit(f"{address} is loading, stopping, or has lost its device")
