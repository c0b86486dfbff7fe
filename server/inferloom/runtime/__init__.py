"""From a file to answers: an `Engine` reads a model, builds plans for it and runs requests through them."""

from inferloom.backends.cache import cache_counts
from inferloom.backends.cuda.backend import gpu_usage
from inferloom.runtime.engine import Engine
from inferloom.runtime.options import BackendReport, Options, survey_backends
from inferloom.runtime.requests import Request
from inferloom.runtime.state import State

__all__ = ["BackendReport", "Engine", "Options", "Request", "State", "cache_counts", "gpu_usage", "survey_backends"]
