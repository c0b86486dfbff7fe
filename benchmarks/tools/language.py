"""Transformers as optimum, ONNX Runtime's optimiser and its weight quantisers, and the genai builder write them."""

from benchmarks.tools.base import ToolFile

FILES: list[ToolFile] = []
