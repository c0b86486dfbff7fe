"""ResNet, BERT and a decoder with seeded weights, at any size and with nothing to download.

Each is written once, against a few layers. `OnnxLayers` records them as a model, and benchmarks/gpu.py runs them
in PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import inputs

# Of the decoder: the channels of a head, and the most tokens of a stream.
HEAD, CONTEXT = 64, 160


def resnet(layers: Any, pixel_values: Any, blocks: Sequence[int] = (3, 4, 6, 3), width: int = 64) -> Any:
    """By default ResNet-50, with its batch norms folded into the convolutions as exporters leave them."""

    def convolve(x: Any, channels: int, filters: int, side: int, stride: int = 1, gain: float = 2) -> Any:
        weight = layers.weight((filters, channels, side, side), (gain / (channels * side * side)) ** 0.5)
        return layers.convolve(x, weight, layers.weight((filters,), 0.1), side // 2, stride)

    x, channels = layers.max_pool(layers.relu(convolve(pixel_values, 3, width, 7, 2))), width
    for level, count in enumerate(blocks):
        inner = width << level
        for block in range(count):
            stride = 2 if level and not block else 1
            y = layers.relu(convolve(x, channels, inner, 1))
            y = layers.relu(convolve(y, inner, inner, 3, stride))
            y = convolve(y, inner, 4 * inner, 1, gain=0.2)
            x = layers.relu(layers.add(y, x if block else convolve(x, channels, 4 * inner, 1, stride, gain=1)))
            channels = 4 * inner
    return _dense(layers, layers.average(x), channels, 1000)


def bert(layers: Any, input_ids: Any, attention_mask: Any, depth: int = 12, width: int = 768, heads: int = 12) -> Any:
    """By default the encoder of BERT-base."""

    def norm(x: Any) -> Any:
        return layers.norm(x, layers.weight((width,), 0.1, 1), layers.weight((width,), 0.1))

    words, places = (layers.weight((rows, width), 1) for rows in (30522, 512))
    x, mask = norm(layers.embed(words, places, input_ids)), layers.mask(attention_mask)
    for _ in range(depth):
        q, k, v = (_dense(layers, x, width, width) for _ in range(3))
        x = norm(layers.add(_dense(layers, layers.attend(q, k, v, mask, heads, width // heads), width, width), x))
        x = norm(layers.add(_dense(layers, layers.gelu(_dense(layers, x, width, 4 * width)), 4 * width, width), x))
    return x


def decoder(
    layers: Any, input_ids: Any, places: Any, depth: int = 32, heads: int = 15, inner: int = 2560, words: int = 49152
) -> Any:
    """By default of SmolLM2-360M's shape. Three heads of queries share each of keys. It gives logits."""
    width = heads * HEAD

    def linear(x: Any, depth: int, columns: int, gain: float = 1) -> Any:
        return layers.linear(x, layers.weight((columns, depth), (gain / depth) ** 0.5))

    def norm(x: Any) -> Any:
        return layers.rms_norm(x, layers.weight((width,), 0.1, 1))

    x = layers.look_up(layers.weight((words, width), 1), input_ids)
    cos, sin = (layers.weight((CONTEXT, HEAD // 2), 0.7) for _ in range(2))
    for number in range(depth):
        y = norm(x)
        q, k, v = (linear(y, width, columns) for columns in (width, width // 3, width // 3))
        mixed = layers.attend_to_past(number, q, k, v, places, cos, sin, heads)
        y = norm(x := layers.add(x, linear(mixed, width, width, 0.1)))
        x = layers.add(x, linear(layers.gate(linear(y, width, inner), linear(y, width, inner)), inner, width, 0.1))
    return linear(norm(x), width, words)


def _dense(layers: Any, x: Any, depth: int, columns: int) -> Any:
    return layers.dense(x, layers.weight((columns, depth), depth**-0.5), layers.weight((columns,), 0.1))


def draw(number: int, shape: Sequence[int], spread: float, mean: float) -> np.ndarray:
    """A network's number-th weight."""
    return np.random.default_rng(number).standard_normal(shape, np.float32) * np.float32(spread) + np.float32(mean)


def resnet_model(**size: Any) -> onnx.ModelProto:
    return _model(resnet, TensorProto.FLOAT, {"pixel_values": ["batch", 3, "height", "width"]}, size)


def bert_model(**size: Any) -> onnx.ModelProto:
    return _model(bert, TensorProto.INT64, dict.fromkeys(("input_ids", "attention_mask"), ("batch", "sequence")), size)


def decoder_model(**size: Any) -> onnx.ModelProto:
    shapes = {"input_ids": ("batch", "sequence"), "attention_mask": ("batch", "total")}
    return _model(decoder, TensorProto.INT64, shapes, size, "logits")


def _text(batch: int) -> inputs.Tensors:
    return {name: inputs.text(batch, 128)[name] for name in ("input_ids", "attention_mask")}


class Network(NamedTuple):
    layers: Callable[..., Any]
    model: Callable[[], onnx.ModelProto]
    feeds: Callable[[int], inputs.Tensors]


NETWORKS = {
    "ResNet-50, 224 x 224": Network(resnet, resnet_model, inputs.images),
    "BERT-base, 128 tokens": Network(bert, bert_model, _text),
}


def _model(
    network: Callable[..., str], kind: int, shapes: dict[str, Any], size: dict[str, Any], output: str = "y"
) -> onnx.ModelProto:
    layers = OnnxLayers()
    layers.nodes.append(helper.make_node("Identity", [network(layers, *shapes, **size)], [output]))
    declared = [helper.make_tensor_value_info(name, kind, shape) for name, shape in shapes.items()]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (output, *layers.presents)]
    graph = helper.make_graph(layers.nodes, network.__name__, declared + layers.pasts, results, layers.constants)
    versions = {"": 20} | {node.domain: 1 for node in layers.nodes if node.domain}
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid(*each) for each in versions.items()]
    )


class OnnxLayers:
    """A tensor is its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.pasts: list[onnx.ValueInfoProto] = []
        self.presents: list[str] = []
        self._weights = 0

    def weight(self, shape: Sequence[int], spread: float, mean: float = 0) -> str:
        self._weights += 1
        return self._constant(draw(self._weights, shape, spread, mean))

    def convolve(self, x: str, weight: str, bias: str, margin: int, stride: int) -> str:
        return self._node("Conv", x, weight, bias, pads=[margin] * 4, strides=[stride] * 2)

    def max_pool(self, x: str) -> str:
        return self._node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])

    def average(self, x: str) -> str:
        return self._node("Flatten", self._node("GlobalAveragePool", x))

    def dense(self, x: str, weight: str, bias: str) -> str:
        return self.add(self.linear(x, weight), bias)

    def linear(self, x: str, weight: str) -> str:
        return self._node("MatMul", x, self._node("Transpose", weight))

    def gate(self, a: str, b: str) -> str:
        return self._node("Mul", self._node("Mul", a, self._node("Sigmoid", a)), b)

    def rms_norm(self, x: str, scale: str) -> str:
        return self._node("SimplifiedLayerNormalization", x, scale, epsilon=1e-5)

    def look_up(self, words: str, ids: str) -> str:
        return self._node("Gather", words, ids)

    def add(self, a: str, b: str) -> str:
        return self._node("Add", a, b)

    def relu(self, x: str) -> str:
        return self._node("Relu", x)

    def gelu(self, x: str) -> str:
        return self._node("Gelu", x)

    def norm(self, x: str, scale: str, bias: str) -> str:
        return self._node("LayerNormalization", x, scale, bias)

    def embed(self, words: str, places: str, ids: str) -> str:
        used = self._node("Slice", places, self._constant([0]), self._node("Shape", ids, start=1))
        return self.add(self.look_up(words, ids), used)

    def mask(self, kept: str) -> str:
        is_kept = self._node("Cast", self._node("Unsqueeze", kept, self._constant([1, 2])), to=TensorProto.BOOL)
        return self._node("Where", is_kept, self._constant(np.float32(0)), self._constant(np.finfo(np.float32).min))

    def attend(self, q: str, k: str, v: str, mask: str, heads: int, depth: int) -> str:
        def split(x: str, *order: int) -> str:
            return self._node("Transpose", self._node("Reshape", x, self._constant([0, 0, heads, depth])), perm=order)

        scores = self._node("MatMul", split(q, 0, 2, 1, 3), split(k, 0, 2, 3, 1))
        scores = self.add(self._node("Mul", scores, self._constant(np.float32(depth**-0.5))), mask)
        mixed = self._node("MatMul", self._node("Softmax", scores), split(v, 0, 2, 1, 3))
        joined = self._node("Transpose", mixed, perm=[0, 2, 1, 3])
        return self._node("Reshape", joined, self._constant([0, 0, heads * depth]))

    def attend_to_past(self, number: int, q: str, k: str, v: str, kept: str, cos: str, sin: str, heads: int) -> str:
        """The attention mask, `kept`, tells the new tokens' places."""
        pasts, presents = ([f"{when}.{number}.{part}" for part in ("key", "value")] for when in ("past", "present"))
        shape = ("batch", heads // 3, "past", HEAD)
        self.pasts += [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in pasts]
        self.presents += presents
        last = self._node("Sub", self._node("ReduceSum", kept, self._constant([1]), keepdims=0), self._constant(1))
        lengths = [
            self._node("Cast", each, to=TensorProto.INT32) for each in (last, self._node("Shape", kept, start=1))
        ]
        settings = {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": heads // 3, "do_rotary": 1}
        name = self._node("GroupQueryAttention", q, k, v, *pasts, *lengths, cos, sin, **settings)
        self.nodes[-1].output.extend(presents)
        return name

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name
