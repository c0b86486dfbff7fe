"""Runs symbols, and expects errors in the same way in process and from a server."""

import contextlib
import json

import numpy as np
import onnx
import onnxruntime
import pytest

import inferloom
from inferloom_client import InferloomError


def exported(symbol, **options):
    model = symbol.to_onnx(**options)
    return onnx.ModelProto.FromString(model) if isinstance(model, bytes) else model


def run(symbol, feeds, weights=None, backends=("reference",)):
    return list(inferloom.load(exported(symbol, weights=weights), backends=backends).run(feeds).values())


def run_elsewhere(model, feeds):
    """By ONNX Runtime, as the file has it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})


def saved(symbol):
    return json.loads(symbol.to_json())


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@contextlib.contextmanager
def refused(match, status="INVALID_ARGUMENT"):
    with pytest.raises((inferloom.Error, InferloomError), match=match) as caught:
        yield
    error = caught.value
    assert (error.code.name if isinstance(error, InferloomError) else error.status) == status
