"""Exports a transformer with optimum, or tunes an export. Usage: tune_transformer.py RECIPE SOURCE FOLDER."""

import shutil
import sys
from functools import partial
from pathlib import Path

import onnx


def export(task: str, repository: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, do_validation=False)


def optimise(level: str, source: str, folder: Path) -> None:
    from optimum.onnxruntime import AutoOptimizationConfig, ORTOptimizer

    config = AutoOptimizationConfig.with_optimization_level(level, for_gpu=level == "O4")
    ORTOptimizer.from_pretrained(source, ["model.onnx"]).optimize(config, folder, file_suffix="")


def optimise_by_onnx_runtime(source: str, folder: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(f"{source}/model.onnx", opt_level=1).save_model_to_file(str(folder / "model.onnx"))


def quantise(source: str, folder: Path, halves: bool = False, format: str = "QOperator", **options: object) -> None:
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16

    quantiser = MatMulNBitsQuantizer(onnx.load(f"{source}/model.onnx"), quant_format=QuantFormat[format], **options)
    quantiser.process()
    model = quantiser.model.model
    onnx.save(convert_float_to_float16(model, keep_io_types=True) if halves else model, folder / "model.onnx")


def quantise_as_bitsandbytes(source: str, folder: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(f"{source}/model.onnx"), MatMulBnb4Quantizer.NF4, 64)
    quantiser.process()
    onnx.save(quantiser.model.model, folder / "model.onnx")


RECIPES = {
    "encoder": partial(export, "feature-extraction"),
    "decoder": partial(export, "text-generation-with-past"),
    **{level: partial(optimise, level) for level in ("O2", "O3", "O4")},
    "optimised": optimise_by_onnx_runtime,
    "q4": partial(quantise, block_size=32, is_symmetric=False),
    "q4f16": partial(quantise, halves=True, block_size=32, is_symmetric=True),
    "q4-qdq": partial(quantise, format="QDQ", block_size=128),
    "q4-gather": partial(quantise, block_size=32, op_types_to_quantize=("MatMul", "Gather")),
    "q8": partial(quantise, bits=8, block_size=64, accuracy_level=4),
    "bnb4": quantise_as_bitsandbytes,
}

if __name__ == "__main__":
    recipe, source, folder = sys.argv[1:]
    RECIPES[recipe](source, Path(folder))
    for file in Path(source).glob("*") if Path(source).is_dir() else ():
        if file.suffix in (".json", ".jinja") and not Path(folder, file.name).exists():
            shutil.copy(file, folder)
