"""Writes FOLDER/fp32 and FOLDER/int4 for OpenVINO GenAI. Usage: convert_for_openvino.py SOURCE FOLDER."""

import shutil
import subprocess
import sys
from pathlib import Path

import nncf
import openvino

if __name__ == "__main__":
    source, folder = sys.argv[1:]
    floats, integers, file = Path(folder, "fp32"), Path(folder, "int4"), "openvino_model.xml"
    export = ["export", "openvino", "--model", source, "--task", "text-generation-with-past", "--weight-format", "fp32"]
    subprocess.run([Path(sys.executable).with_name("optimum-cli"), *export, floats], check=True)
    shutil.copytree(floats, integers)
    # SmolLM2's width is no multiple of the default group.
    options = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": 64, "all_layers": True}
    compressed = nncf.compress_weights(openvino.Core().read_model(floats / file), **options)
    openvino.save_model(compressed, integers / file, compress_to_fp16=False)
