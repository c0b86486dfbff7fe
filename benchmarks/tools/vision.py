"""Classifiers, detectors, segmenters and recurrent networks from PyTorch."""

from benchmarks.tools.base import ToolFile

FILES: list[ToolFile] = []
