"""Ways to call Generate, and to wait for what the server's metrics show."""

import time
from contextlib import contextmanager

import grpc

from inferloom_client.v1.text_pb2 import GenerateRequest
from inferloom_client.v1.text_pb2_grpc import TextServiceStub

STALLED_TOKENS = 1000


def tokens(pieces):
    return [id for piece in pieces for id in piece.token_ids]


def text(pieces):
    return "".join(piece.text for piece in pieces)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def stalled(server, model, prompt):
    """A call with long replies and a small window, of which one reply has been read. Gives that, and the call."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024), ("grpc.use_local_subchannel_pool", 1)]
    request = GenerateRequest(
        model=model, prompt_token_ids=prompt, max_tokens=STALLED_TOKENS, temperature=0, ignore_eos=True, logprobs=20
    )
    with grpc.insecure_channel(server.address, options) as channel:
        call = TextServiceStub(channel).Generate(request)
        yield next(call), call
