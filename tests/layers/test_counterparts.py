"""Each call of the interfaces that the layer view is modelled on, with its counterpart here and what that must give.

They are Arm NN's IConnectableLayer, NvNeural's INetworkRuntime and TensorRT's TensorDescriptor. Left out is C++
housekeeping: destructors, addRef, release, queryInterface and typeID.
"""

from unittest.mock import Mock

import numpy as np
import pytest

from tests.layers.networks import WEIGHTS, classifier, image
from tests.runtime.harness import reference

EXPECTED = reference(classifier()).run({"image": image()}, ["s", "r", "b", "logits"])


def names(layers):
    return [layer.name for layer in layers]


def near(array):
    return pytest.approx(array, abs=1e-5)


def visits(layer):
    layer.accept(visitor := Mock())
    ((seen, parameters, constants, name),) = (call.args for call in visitor.visit.call_args_list)
    return seen.name, parameters, list(constants), name


def rerun(session, *edits):
    """What a run computes after the edits, which the caller has just made."""
    session.run()
    return session.executed


def placed(session, layer, *edits):
    session.run()
    return session.layer(layer).backend


OF_A_NETWORK = {
    "IConnectableLayer::GetName": (lambda n: n.layer("head").name, "head"),
    "IConnectableLayer::GetGuid": (lambda n: len({layer.guid for layer in n.layers}), 13),
    "IConnectableLayer::GetType": (lambda n: n.layer("head").op, "Gemm"),
    "IConnectableLayer::GetParameters": (
        lambda n: (n.layer("head").parameters, n.layer("relu").parameters),
        ({"transB": 1}, {}),
    ),
    "IConnectableLayer::GetNumInputSlots": (lambda n: len(n.layer("head").input_slots), 3),
    "IConnectableLayer::GetNumOutputSlots": (lambda n: len(n.layer("head").output_slots), 1),
    "IConnectableLayer::GetInputSlot const": (lambda n: n.layer("head").input_slots[0].connection.layer.op, "Flatten"),
    "IConnectableLayer::GetOutputSlot const": (
        lambda n: names(slot.layer for slot in n.layer("relu").output_slots[0].connections),
        ["left", "skip"],
    ),
    "IConnectableLayer::InferOutputShapes": (lambda n: n.layer("head").infer_output_shapes([(7, 10)]), [(7, 4)]),
    "IConnectableLayer::ExecuteStrategy": (
        lambda n: visits(n.layer("head")),
        ("head", {"transB": 1}, ["B", "C"], "head"),
    ),
    "IConnectableLayer::GetConstantTensorsByRef": (lambda n: n.layer("head").constants["B"], near(WEIGHTS["head_w"])),
    "INetworkRuntime::networkName": (lambda n: n.name == "g" or n.name.startswith("network"), True),
    "INetworkRuntime::defaultBackendId": (lambda n: n.default_backend == n.steps[0].backend, True),
    "INetworkRuntime::defaultTensorFormat": (lambda n: n.default_format, "LINEAR"),
    "INetworkRuntime::getBackend": (lambda n: (n.backend("cpu").name, n.backend("cpu").available), ("cpu", True)),
    "INetworkRuntime::weightsLoader": (lambda n: n.weights_loader, None),
    "INetworkRuntime::layerCount": (lambda n: len(n.layers), 13),
    "INetworkRuntime::getLayerByName": (lambda n: n.layer("gate").op, "Sigmoid"),
    "INetworkRuntime::getAllLayers": (lambda n: names(n.layers[1:]), [node.name for node in classifier().graph.node]),
    "INetworkRuntime::getInputLayers": (lambda n: names(n.input_layers), ["image"]),
    "INetworkRuntime::getOutputLayers": (lambda n: names(n.output_layers), ["softmax", "spare"]),
    "INetworkRuntime::getAcceptorLayers": (lambda n: names(n.acceptors("stem")), ["relu", "right"]),
    "INetworkRuntime::getDependentLayers": (lambda n: names(n.dependents("head")), ["head", "softmax"]),
    "INetworkRuntime::getInfluenceLayers": (lambda n: names(n.influences("relu")), ["image", "stem", "relu"]),
    "INetworkRuntime::getWeightsForLayer": (
        lambda n: n.weights("stem", "W", "cpu", "HWC"),
        near(WEIGHTS["stem_w"].transpose(0, 2, 3, 1)),
    ),
    "INetworkRuntime::getWeightsDimensionForLayer": (
        lambda n: n.weights_descriptor("stem", "W", "cpu", "CHW2").shape,
        (10, 2, 2, 3, 3),
    ),
}

OF_A_SESSION = {
    "IConnectableLayer::GetInputSlot": (
        lambda s: (s.disconnect(s.layer("gate").input_slots[0]), names(s.acceptors("right")))[1],
        [],
    ),
    "IConnectableLayer::GetOutputSlot": (
        lambda s: rerun(
            s, s.disconnect(slot := s.layer("pool").input_slots[0]), s.connect(s.layer("relu").output_slots[0], slot)
        ),
        ["pool", "flatten", "head", "softmax"],
    ),
    "IConnectableLayer::BackendSelectionHint": (lambda s: placed(s, "gate", s.hint("gate", "reference")), "reference"),
    "IConnectableLayer::SetBackendId": (lambda s: placed(s, "head", s.pin("head", "reference")), "reference"),
    # An activation that nothing has fused runs by the back end's own kernel for it.
    "INetworkRuntime::defaultForwardActivation": (lambda s: s.tensor("gate"), near(1 / (1 + np.exp(-EXPECTED["b"])))),
    "INetworkRuntime::getTensor": (
        lambda s: s.tensor("relu", "HWC16", "reference"),
        near(np.pad(EXPECTED["r"].transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 6)])),
    ),
    "INetworkRuntime::getInternalTensor": (
        lambda s: s.internal_tensor("stem"),
        near(EXPECTED["s"].transpose(0, 2, 3, 1)),
    ),
    "INetworkRuntime::getLayerInternalDimensions": (
        lambda s: (s.internal_descriptor("pool").shape, s.bypass("pool"), s.internal_descriptor("pool").shape)[::2],
        ((2, 10, 1, 1), (2, 10, 6, 5)),
    ),
    "INetworkRuntime::mapLayerAsWeightsData": (
        lambda s: (s.map_layer_as_weights("head", "C", "spare"), s.tensor("head"))[1],
        near(EXPECTED["logits"] - 2 * WEIGHTS["head_b"]),
    ),
    "INetworkRuntime::reshapeLater": (lambda s: rerun(s, s.reshape_later("flatten")), ["flatten", "head", "softmax"]),
    "INetworkRuntime::setAffectedForward": (lambda s: rerun(s, s.mark_affected("head")), ["head", "softmax"]),
}

OF_A_DESCRIPTOR = {
    "tensorName": ("tensor_name", "image"),
    "userShape": ("user_shape", (1, 3, 3, 4)),
    "shape": ("shape", (1, 2, 2, 3, 4)),
    "stride": ("stride", (48, 24, 1, 8, 2)),
    "strideOrder": ("stride_order", (4, 3, 0, 2, 1)),
    "dataType": ("data_type", np.float32),
    "bytesPerComponent": ("bytes_per_component", 4),
    "componentsPerVector": ("components_per_vector", 2),
    "vectorizedDim": ("vectorized_dim", 1),
    "sizeInBytes": ("size_in_bytes", 192),
    "ioMode": ("io_mode", "INPUT"),
}


@pytest.mark.parametrize("call", OF_A_NETWORK)
def test_a_call_on_a_network(network, call):
    counterpart, expected = OF_A_NETWORK[call]
    assert counterpart(network) == expected


@pytest.mark.parametrize("call", OF_A_SESSION)
def test_a_call_on_a_session(network, call):
    counterpart, expected = OF_A_SESSION[call]
    with network.session() as session:
        session.set_input("image", image())
        session.run()
        assert counterpart(session) == expected


@pytest.mark.parametrize("member", OF_A_DESCRIPTOR)
def test_a_member_of_a_descriptor(network, member):
    field, expected = OF_A_DESCRIPTOR[member]
    assert getattr(network.describe({"image": (1, 3, 3, 4)}, {"image": "CHW2"}).inputs[0], field) == expected


def test_memPlacement(open_network):
    (descriptor,) = open_network(classifier(), pins={"*": "cpu"}).describe().inputs
    assert descriptor.mem_placement == "CPU"
