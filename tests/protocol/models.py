"""A model repository with the kinds of config.pbtxt that Triton's users write."""

import numpy as np
from onnx import helper
from tritonclient.utils import triton_to_np_dtype

from tests.server import graphs

DATATYPES = ["BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"]
DATATYPES += ["FP16", "BF16", "FP32", "FP64", "BYTES"]

CLASSIFIER = """
# As exported by the training job.
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [
  {
    name: "y"
    data_type: TYPE_FP32
    dims: 3
    label_filename: "labels.txt"
  }
]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
optimization { execution_accelerators { gpu_execution_accelerator : [ { name : "tensorrt"
  parameters { key: "precision_mode" value: "FP16" } } ] } }
parameters: { key: "intra_op_thread_count" value: { string_value: "0" } }
"""

RESHAPED = """
backend: "onnxruntime"
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
output { name: "y" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [ ] } }
"""

RECURRENT = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: [ 1 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ 2 ] }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  state [
    { input_name: "total" output_name: "next_total" data_type: TYPE_FP32 dims: [ 1 ] },
    { input_name: "product" output_name: "next_product" data_type: TYPE_FP32 dims: [ 1 ]
      initial_state: { data_type: TYPE_FP32 dims: [ 1 ] data_file: "one" name: "one" } }
  ]
}
"""

CONTROLLED = """
sequence_batching { control_input [
  { name: "start" control [ { kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 1 ] } ] },
  { name: "end" control [ { kind: CONTROL_SEQUENCE_END fp32_false_true: [ 0, 10 ] } ] },
  { name: "id" control [ { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } ] }
] }
"""

SIZED = """
max_batch_size: 4
sequence_batching { state { input_name: "h" output_name: "next" data_type: TYPE_FP32 dims: [ 3, -1 ] } }
"""

RAGGED = """
max_batch_size: 16
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1 ] allow_ragged_batch: true } ]
batch_input [ { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_FP32 source_input: "x" } ]
"""


def recurrent():
    """y is the sum and the product of x so far."""
    return graphs.parse(
        """g (float[b, 1] x, float[b, 1] total, float[b, 1] product)
            => (float[b, 2] y, float[b, 1] next_total, float[b, 1] next_product) {
            next_total = Add(total, x)
            next_product = Mul(product, x)
            y = Concat<axis = 1>(next_total, next_product)
        }"""
    )


def write(folder, versions, config=None, file="model.onnx"):
    for version, model in versions.items():
        graphs.save(model, folder / str(version) / file)
    if config is not None:
        folder.mkdir(exist_ok=True)
        (folder / "config.pbtxt").write_text(config)
    return folder


def write_repository(root):
    for datatype in DATATYPES:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(triton_to_np_dtype(datatype)))
        write(root / datatype, {1: graphs.identity(element_type)})
    write(root / "dense", {1: graphs.dense()})
    write(root / "add", {1: graphs.add()})
    write(root / "scalar", {1: graphs.identity(shape=[])})
    write(root / "reshaped", {1: graphs.scale(2)}, RESHAPED)

    classifier = write(root / "classifier", {1: graphs.identity(shape=["n", 3])})
    # As Notepad saves them.
    (classifier / "config.pbtxt").write_text(CLASSIFIER, "utf-8-sig", newline="\r\n")
    (classifier / "labels.txt").write_text("ant\nbee\ncaf\u00e9\n", "utf-8-sig", newline="\r\n")

    labelled = write(root / "labelled", {1: graphs.scale(1)}, 'output { name: "y" label_filename: "labels.txt" }')
    (labelled / "labels.txt").write_text("a\fb\nc\u2028d\x85\n\ne", "utf-8")
    weighted = """g (float[n, 3] x, float[n] weight, float[3] bias) => (int64[n] label, float[n, 3] p) {
        column = Unsqueeze(weight, one)
        scaled = Mul(x, column)
        p = Add(scaled, bias)
        label = ArgMax<axis = 1, keepdims = 0>(p)
    }"""
    weighted = graphs.parse(weighted, one=np.int64([1]), bias=np.zeros(3, np.float32))
    write(root / "weighted", {1: weighted})
    write(root / "weighted_batches", {1: weighted}, "max_batch_size: 8")
    write(root / "biased", {1: weighted}, 'input { name: "bias" dims: 3 optional: true }')
    write(root / "narrowed", {"007": graphs.scale(2)}, 'input { name: "x" dims: 1 } parameters { key: "a" value {} }')

    scales = {version: graphs.scale(version) for version in (1, 2, 10)}
    write(root / "latest", scales, "")
    write(root / "two", scales, "version_policy: { latest: { num_versions: 2 } }")
    write(root / "all", scales, "version_policy { all {} }")
    write(root / "specific", scales, "version_policy { specific { versions: [1, 2] } }")
    write(root / "renamed", {1: graphs.scale(3)}, 'default_model_filename: "net.onnx"', file="net.onnx")
    graphs.save(graphs.scale(4), root / "nested/1/model.onnx/model.onnx", external=True)

    write(root / "recurrent", {1: recurrent()}, RECURRENT)
    (root / "recurrent/initial_state").mkdir()
    (root / "recurrent/initial_state/one").write_bytes(np.float32(1).tobytes())
    settings = 'state = { total = "next_total", product = "next_product" }\n'
    (write(root / "by_settings", {1: recurrent()}) / "model.toml").write_text(settings)
    controlled = """g (float[1] x, float[1] start, float[1] end, int32[1] id) => (float[1] y) {
        number = Cast<to = 1>(id)
        y = Sum(x, start, end, number)
    }"""
    write(root / "controlled", {1: graphs.parse(controlled)}, CONTROLLED)
    sized = """g (float[b, 1, w] x, float[b, k, w] h) => (float[b, k, w] y, float[b, k, w] next) {
        next = Add(h, x)
        y = Neg(next)
    }"""
    write(root / "sized", {1: graphs.parse(sized)}, SIZED)

    write(root / "ensemble", {}, 'platform: "ensemble" ensemble_scheduling { step [ { model_name: "dense" } ] }')
    write(root / "damaged", {1: graphs.scale(1)}, "input [ { name: ")
    write(root / "mistyped", {1: graphs.scale(1)}, 'input { name: "x" data_type: TYPE_INT64 dims: -1 }')
    write(root / "misshapen", {1: graphs.scale(1)}, 'max_batch_size: 8 input { name: "x" dims: 5 }')
    ragged = "g (float[n] x, float[b] ends) => (float[n] y, float[b] z) { y = Neg(x) z = Neg(ends) }"
    write(root / "ragged", {1: graphs.parse(ragged)}, RAGGED)
    write(root / "prying", {1: graphs.scale(1)}, 'output { name: "y" label_filename: "../classifier/labels.txt" }')
    return root
