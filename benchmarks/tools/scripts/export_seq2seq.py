"""Usage: python export_seq2seq.py REPOSITORY TASK FOLDER. The merged decoder becomes model.onnx."""

import sys
from pathlib import Path

from optimum.exporters.onnx import main_export

repository, task, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
main_export(repository, folder, task=f"{task}-with-past", do_validation=False)
(folder / "decoder_model_merged.onnx").replace(folder / "model.onnx")
for unmerged in folder.glob("decoder_*.onnx"):
    unmerged.unlink()
