"""Encoder-decoders, with the merged decoders that optimum exports."""

from benchmarks.tools.base import ToolFile

FILES: list[ToolFile] = []
