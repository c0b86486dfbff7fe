"""The tools that write the files, each set with its pins."""

from benchmarks.programs import TORCH_EXTRAS
from benchmarks.tools.base import Environment

# optimum-onnx needs transformers 4.
OPTIMUM = Environment(
    "optimum",
    (
        "onnx==1.24.0",
        "onnx-ir==1.2.0",
        "onnxruntime==1.32.0",
        "onnxscript==0.7.2",
        "optimum==2.1.0",
        "optimum-onnx==0.1.0",
        "torch==2.13.0",
        "transformers==4.57.6",
    ),
)
# The builder needs transformers 5.
GENAI = Environment(
    "genai",
    (
        "gguf==0.19.0",
        "onnx==1.24.0",
        "onnx-ir==1.2.0",
        "onnxruntime==1.32.0",
        "onnxruntime-genai==0.18.0",
        "sentencepiece==0.2.3",
        "torch==2.13.0",
        "transformers==5.27.1",
    ),
)
OPENVINO = Environment(
    "openvino-genai",
    (
        "nncf==3.4.0",
        "openvino-genai==2026.4.1.0",
        "optimum==2.3.1",
        "optimum-intel==2.4.0",
        "torch==2.13.0",
        "transformers==5.15.1",
    ),
    TORCH_EXTRAS,
)
