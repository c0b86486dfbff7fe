"""The operators that ONNX Runtime's tools write, most of them in the domain com.microsoft. Importing this adds them."""

from inferloom.ops.contrib import attention, classical, dense, normalisation, quantised, weight_only

__all__ = ["attention", "classical", "dense", "normalisation", "quantised", "weight_only"]
