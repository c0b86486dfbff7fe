"""The operators of the domain `inferloom`, against NumPy's indexing, ONNX Runtime and published figures."""

import numpy as np
import onnx
import pytest

import inferloom
from tests.runtime.harness import assert_compiled, build
from tests.runtime.oracle import check, onnx_runtime, parse


def waves(seed, *shape):
    return np.sin(np.arange(np.prod(shape)) * 1.7 + seed).reshape(shape).astype(np.float32)


def check_layer(op_type, inputs, expected, fed=1, **attributes):
    """The first `fed` inputs come with the request, with sizes that the file does not know; the rest are weights."""
    names = ["" if array is None else f"x{slot}" for slot, array in enumerate(inputs)]
    results = {f"y{slot}": np.asarray(array) for slot, array in enumerate(expected)}
    feeds = dict(zip(names[:fed], inputs, strict=False))
    model = parse("g () => () {}")
    model.graph.node.append(onnx.helper.make_node(op_type, names, results, domain="inferloom", **attributes))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    for name, array in zip(names, inputs, strict=True):
        if name in feeds:
            type_ = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, type_, [None] * array.ndim))
        elif name:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return check(model, [feeds], lambda feeds: results)


X = waves(0, 2, 6, 4, 5)


def test_stack():
    assert_compiled(check_layer("Stack", [X, -X, X * X], [np.stack([X, -X, X * X], -2)], 2, axis=-2))


def test_rank():
    check_layer("Rank", [X], [np.int32(4)])


def test_permute():
    assert_compiled(check_layer("Permute", [X], [np.moveaxis(X, range(4), [0, 3, 1, 2])], mappings=[0, 3, 1, 2]))


def test_channel_shuffle():
    # The order is that of torch.nn.functional.channel_shuffle.
    assert_compiled(check_layer("ChannelShuffle", [X], [X[:, [0, 3, 1, 4, 2, 5]]], groups=2))


@pytest.mark.parametrize(("layout", "order"), [("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))])
def test_space_to_batch_and_back(layout, order):
    space = waves(0, 2, 5, 4, 3)
    padded = np.pad(space, [(0, 0), (1, 0), (2, 3), (0, 0)])
    batch = np.concatenate([padded[:, row::2, column::3] for row in range(2) for column in range(3)])
    space, batch = space.transpose(order), batch.transpose(order)
    common = {"block_shape": [2, 3], "data_layout": layout}
    assert_compiled(check_layer("SpaceToBatchNd", [space], [batch], pads=[1, 0, 2, 3], **common))
    assert_compiled(check_layer("BatchToSpaceNd", [batch], [space], crops=[1, 0, 2, 3], **common))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, 1:-1:2, ::-1],
        np.s_[-1, ..., None, 3:0:-2],
        np.s_[None, 0, :2, -2, 9:],
        np.s_[..., 1],
        np.s_[1, 2, 3, 4],
    ],
    ids=str,
)
def test_strided_slice(index):
    parts = [each if isinstance(each, slice) else slice(each if isinstance(each, int) else 0, 0) for each in index]

    def mask(flags):
        return sum(flag << entry for entry, flag in enumerate(flags))

    network = check_layer(
        "StridedSlice",
        [X],
        [X[index]],
        begin=[each.start or 0 for each in parts],
        end=[each.stop or 0 for each in parts],
        stride=[each.step or 1 for each in parts],
        begin_mask=mask(each.start is None for each in parts),
        end_mask=mask(each.stop is None for each in parts),
        shrink_axis_mask=mask(isinstance(each, int) for each in index),
        ellipsis_mask=mask(each is ... for each in index),
        new_axis_mask=mask(each is None for each in index),
    )
    assert_compiled(network)


def gate_weights(state):
    """For 3 inputs and 4 cells: the input's weights, the state's, and the biases, for each gate."""
    return [
        waves(4 * kind + gate, *shape) for kind, shape in enumerate([(4, 3), (4, state), (4,)]) for gate in range(4)
    ]


def test_a_sequence_with_projection_gives_what_pytorch_does():
    # From torch.nn.LSTM(3, 4, proj_size=2, batch_first=True) in PyTorch 2.13, with these weights.
    outputs = np.float32([[[-0.153542, -0.12628], [-0.2635, -0.414464], [-0.416007, -0.575384]]])
    cell = np.float32([[-0.864489, -0.868684, 0.623523, 0.810578]])
    inputs = [waves(13, 1, 3, 3), waves(14, 1, 2), waves(15, 1, 4), *gate_weights(2), None, None, None, waves(12, 2, 4)]
    assert_compiled(check_layer("UnidirectionalSequenceLstm", inputs, [outputs, outputs[:, -1], cell], 3))


@pytest.mark.parametrize("coupled", [0, 1])
def test_peepholes_and_coupled_gates_give_what_onnx_runtime_does(coupled):
    weights, peepholes = gate_weights(4), [waves(20 + gate, 4) for gate in range(3)]
    # ONNX orders the gates i, o, f, c. Coupled, it derives f from i, and sigmoid(-x) is 1 - sigmoid(x).
    as_onnx = [
        [-each[1] if coupled else each[0], each[-1], *each[1:-1]]
        for each in (weights[:4], weights[4:8], weights[8:], peepholes)
    ]
    w, r, b, p = (np.concatenate(each)[None] for each in as_onnx)
    x, h, c = waves(13, 5, 2, 3), waves(14, 2, 4), waves(15, 2, 4)
    peer = build(
        f'y, hn, cn = LSTM<hidden_size=4, input_forget={coupled}>(x, w, r, b, "", h, c, p)',
        {"x": "float[5,2,3]"},
        {"w": w, "r": r, "b": np.concatenate([b, b * 0], 1), "p": p, "h": h[None], "c": c[None]},
    )
    y, last, cell = onnx_runtime(peer)({"x": x}).values()
    given = [None if coupled and slot % 4 == 0 else each for slot, each in enumerate(weights + peepholes)]
    check_layer("UnidirectionalSequenceLstm", [x, h, c, *given], [y[:, 0], last[0], cell[0]], 3, time_major=1)


def by_the_book(x, h, c, weights, norms=None):
    """The cell's equations in float64: the new output before any projection, as a function of the new cell state."""
    sums = [x.astype(float) @ weights[gate].T + h @ weights[4 + gate].T for gate in range(4)]
    if norms:
        sums = [(s - s.mean(1, keepdims=True)) / s.std(1, keepdims=True) * n for s, n in zip(sums, norms, strict=True)]
    i, f, g, o = (s + bias for s, bias in zip(sums, weights[8:], strict=True))
    cell = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
    return lambda cell: np.tanh(cell) / (1 + np.exp(-o)), cell


def test_a_step_with_layer_norm_and_clips():
    x, h, c, weights = waves(13, 3, 3), waves(14, 3, 2), waves(15, 3, 4), gate_weights(2)
    norms, projection, bias = [waves(30 + gate, 4) for gate in range(4)], waves(12, 2, 4), waves(40, 2) / 4
    output_of, cell = by_the_book(x, h, c, weights, norms)
    output = output_of(cell.clip(-0.5, 0.5)) @ projection.T + bias
    assert 0 < (abs(cell) > 0.5).mean() < 1 and 0 < (abs(output) > 0.25).mean() < 1
    expected = [np.float32(output.clip(-0.25, 0.25)), np.float32(cell.clip(-0.5, 0.5))]
    inputs = [x, h, c, *weights, None, None, None, projection, bias, *norms]
    assert_compiled(check_layer("Lstm", inputs, expected, 3, cell_clip=0.5, projection_clip=0.25))


@pytest.mark.parametrize(("op_type", "narrow", "zero"), [("QLstm", np.int8, -3), ("QuantizedLstm", np.uint8, 128)])
def test_a_quantised_step(op_type, narrow, zero):
    real = [waves(13, 3, 3), waves(14, 3, 4), waves(15, 3, 4), *gate_weights(4)]
    types = [narrow, narrow, np.int16, *[narrow] * 8, *[np.int32] * 4]
    scales = [2**-6 if type_ is narrow else 2**-11 for type_ in types]
    zeros = [zero * (type_ is narrow) for type_ in types]

    def quantised(slot, array):
        return (np.rint(array / scales[slot]) + zeros[slot]).astype(types[slot])

    inputs = [quantised(slot, array) for slot, array in enumerate(real)]
    x, h, c, *weights = ((each.astype(float) - z) * s for each, s, z in zip(inputs, scales, zeros, strict=True))
    output_of, cell = by_the_book(x, h, c, weights)
    expected = [quantised(1, output_of(cell)), quantised(2, cell)]
    assert_compiled(check_layer(op_type, inputs, expected, 3, scales=scales, zero_points=zeros))


@pytest.mark.parametrize(
    ("regular", "lefts", "classes", "scores"),
    [(1, [10, 10], [1, 0, 0], [0.95, 0.93, 0]), (0, [10, 0, 100], [1, 0, 0], [0.95, 0.9, 0.3])],
)
def test_detections_are_those_of_arm_nns_own_example(regular, lefts, classes, scores):
    """The figures are from RefDetectionPostProcessTests.cpp in Arm NN."""
    encodings = np.float32([[[0, shift, 0, 0] for shift in (0, 1, -1, 0, 1, 0)]])
    given = np.float32([[[0] * 6, [0.9, 0.75, 0.6, 0.93, 0.5, 0.3], [0.8, 0.72, 0.5, 0.95, 0.4, 0.2]]]).swapaxes(1, 2)
    anchors = np.float32([[0.5, left + 0.5, 1, 1] for left in (0, 0, 0, 10, 10, 100)])
    boxes = [[0, left, 1, left + 1] for left in lefts] + [[0] * 4] * (3 - len(lefts))
    expected = [np.float32([each]) for each in (boxes, classes, scores, len(lefts))]
    options = {"scale_y": 10.0, "scale_x": 10.0, "scale_h": 5.0, "scale_w": 5.0, "nms_iou_threshold": 0.5}
    check_layer(
        "DetectionPostProcess",
        [encodings, given, anchors],
        expected,
        2,
        max_detections=3,
        use_regular_nms=regular,
        **options,
    )


def test_a_box_is_decoded_against_its_anchor():
    # The centre is (2 / 10 * 2 + 5, -4 / 8 * 4 + 7) = (5.4, 5), and the size is (3 * 2, 0.5 * 4).
    inputs = [
        np.float32([[[2, -4, 5 * np.log(3), 2 * np.log(0.5)]]]),
        np.float32([[[0.9, 0.2, 0.6]]]),
        np.float32([[5, 7, 2, 4]]),
    ]
    expected = [np.float32([each]) for each in ([[2.4, 4, 8.4, 6]] * 2, [1, 0], [0.6, 0.2], 2)]
    options = {"scale_y": 10.0, "scale_x": 8.0, "scale_h": 5.0, "scale_w": 2.0, "nms_iou_threshold": 0.5}
    check_layer("DetectionPostProcess", inputs, expected, 2, max_detections=1, max_classes_per_detection=2, **options)


def test_only_the_branch_that_is_taken_runs():
    """Each branch would fail on the other's requests. Two merges share one, which has a switch of its own."""
    model = parse("""g (float[n] x, bool c, bool d) => (y, z) <int64[2] square = {2, 2}, int64 far = {6}> {
        f, t = inferloom.Switch(x, c)
        r = Reshape(t, square)
        rf, rt = inferloom.Switch(r, d)
        negated = Neg(rt)
        inner = inferloom.Merge(d, negated, rf)
        a = ReduceSum<keepdims=0>(inner)
        b = Gather(f, far)
        y = inferloom.Merge(c, a, b)
        largest = ReduceMax<keepdims=0>(r)
        z = inferloom.Merge(c, largest, b)
    }""")

    def expected(feeds):
        x = feeds["x"]
        return {"y": x.sum() * (-1 if feeds["d"] else 1), "z": x.max()} if feeds["c"] else {"y": x[6], "z": x[6]}

    requests = [{"x": waves(n, n), "c": np.array(n == 4), "d": np.array(d)} for n in (4, 7) for d in (False, True)]
    assert_compiled(check(model, requests, expected))


def test_an_unknown_attribute_is_refused():
    with pytest.raises(inferloom.Error, match="Unrecognized attribute: axes"):
        check_layer("Stack", [X], [X[None]], axes=[0])
