"""Transformers as optimum, ONNX Runtime's optimiser and its weight quantisers, and the genai builder write them."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import inputs
from benchmarks.accuracy import Answer, require_close
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime
from benchmarks.tools.base import ToolFile
from benchmarks.tools.environments import GENAI, OPTIMUM

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_HALF_TOLERANCE = 1e-2


def _sentences(file: Path) -> dict[str, Tensors]:
    return {"1x16": inputs.text(1, 16), "8x64": inputs.text(8, 64, padded=True)}


def _tokens(file: Path) -> dict[str, Tensors]:
    return {"64 new": decoder_feeds(file, 64, 0), "1 after 128": decoder_feeds(file, 1, 128)}


def decoder_feeds(file: Path, length: int, past: int) -> Tensors:
    random, config = np.random.default_rng(0), json.loads(next(file.parent.glob("*config.json")).read_text())
    if (genai := file.with_name("genai_config.json")).exists():
        config = json.loads(genai.read_text())["model"]["decoder"]
    feeds = {
        "input_ids": random.integers(0, 40000, (1, length)),
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
    }
    found = {}
    for each in onnx.load(file, load_external_data=False).graph.input:
        if each.name in feeds:
            found[each.name] = feeds[each.name]
        else:
            _, heads, _, width = (size.dim_value for size in each.type.tensor_type.shape.dim)
            found[each.name] = random.standard_normal((1, heads, past, width or config["head_size"]), np.float32)
    return found


def _in_halves(file: Path, feeds: Tensors, answer: Answer) -> str:
    return f"{require_close(answer, onnx_runtime(file, 1)(feeds), _HALF_TOLERANCE):.0e}"


def _as_written(file: Path, feeds: Tensors, answer: Answer) -> str:
    """Optimised, ONNX Runtime rounds the activations of such a file to eight bits, which the file does not allow."""
    return f"{require_close(answer, onnx_runtime(file, 1, optimise=False)(feeds)):.0e}"


def _as_near_the_float_answer(file: Path, feeds: Tensors, answer: Answer) -> str:
    """The file allows 8-bit activations. The float answer is ONNX Runtime's with that allowance taken out."""
    model = onnx.load(file)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    exact, theirs = (onnx_runtime(each, 1)(feeds) for each in (model.SerializeToString(), file))
    name = next(iter(exact))
    ratio = np.linalg.norm(answer[name] - exact[name]) / np.linalg.norm(theirs[name] - exact[name])
    assert ratio < 1.25, f"output {name!r} is {ratio:.2f} times as far from the float answer as ONNX Runtime's"
    return f"{ratio:.2f} of its own"


def _exported(recipe: str, repository: str) -> Callable[[Path], None]:
    return partial(OPTIMUM.run, "tune_transformer.py", recipe, repository)


def _built(precision: str) -> Callable[[Path], None]:
    return partial(GENAI.run, "build_decoder.py", SMOLLM, precision)


def _tuned(plain: ToolFile, recipe: str, **others: Callable[..., str]) -> ToolFile:
    def make(folder: Path) -> None:
        OPTIMUM.run("tune_transformer.py", recipe, plain.path().parent, folder)

    return ToolFile(f"{plain.name.removesuffix('-optimum')}-{recipe}", make, plain.workloads, **others)


ENCODER = ToolFile("minilm-optimum", _exported("encoder", MINILM), _sentences)
DECODER = ToolFile("smollm-optimum", _exported("decoder", SMOLLM), _tokens)
GPT2 = ToolFile("distilgpt2-optimum", _exported("decoder", "distilbert/distilgpt2"), _tokens)
FILES = [
    ENCODER,
    *(_tuned(ENCODER, recipe) for recipe in ("O2", "O3", "optimised", "q4", "q4-gather", "bnb4")),
    *(_tuned(ENCODER, recipe, judge=_in_halves) for recipe in ("O4", "q4f16")),
    _tuned(ENCODER, "q4-qdq", judge=_as_written),
    _tuned(ENCODER, "q8", judge=_as_near_the_float_answer),
    GPT2,
    _tuned(GPT2, "O2"),
    DECODER,
    _tuned(DECODER, "q4"),
    ToolFile("smollm-genai", _built("fp32"), _tokens),
    ToolFile("smollm-genai-int4", _built("int4"), _tokens, _as_near_the_float_answer),
]
