"""A model.py for Triton's Python back end, the only one that installs without Docker.

It runs the model.onnx beside it with ONNX Runtime, a batch at a time. With no such file, it hands its input back.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.inputs, self.outputs = ([each["name"] for each in config[kind]] for kind in ("input", "output"))
        self.session = None
        if (file := Path(__file__).with_name("model.onnx")).exists():
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = int(config["parameters"]["threads"]["string_value"])
            self.session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def execute(self, requests: list) -> list:
        """Triton joins only requests of equal shapes, and each has one row."""
        answers = [
            [triton.get_input_tensor_by_name(each, name).as_numpy() for name in self.inputs] for each in requests
        ]
        if self.session:
            feeds = dict(zip(self.inputs, map(np.concatenate, zip(*answers, strict=True)), strict=True))
            results = self.session.run(self.outputs, feeds)
            answers = [[result[row : row + 1] for result in results] for row in range(len(requests))]
        return [triton.InferenceResponse(list(map(triton.Tensor, self.outputs, answer))) for answer in answers]
