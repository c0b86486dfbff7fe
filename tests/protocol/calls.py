import queue
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def inputs(**arrays):
    """Lists become float32."""
    arrays = {name: np.array(each, np.float32) if isinstance(each, list) else each for name, each in arrays.items()}
    return [
        InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@contextmanager
def refused(status, text):
    with pytest.raises(InferenceServerException, match=text) as caught:
        yield
    assert caught.value.status() == f"StatusCode.{status}"


@contextmanager
def streaming(client):
    """Gives a function that waits for the next (result, error)."""
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put((result, error)))
    try:
        yield lambda: replies.get(timeout=60)
    finally:
        client.stop_stream()
