"""Classical models and text pipelines from scikit-learn and the boosting libraries."""

from benchmarks.tools.base import ToolFile

FILES: list[ToolFile] = []
