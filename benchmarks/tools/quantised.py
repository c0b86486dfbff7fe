"""Files with 8-bit activations, from ONNX Runtime's static and dynamic quantisers."""

from benchmarks.tools.base import ToolFile

FILES: list[ToolFile] = []
