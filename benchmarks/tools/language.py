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
from benchmarks.peers import Run, onnx_runtime
from benchmarks.tools.base import ToolFile
from benchmarks.tools.environments import GENAI, OPTIMUM

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_HALF_TOLERANCE = 1e-2
_PAST = "past_key_values"


def _sentences(file: Path) -> dict[str, Tensors]:
    return {"1x16": inputs.text(1, 16), "8x64": inputs.text(8, 64, padded=True)}


def _tokens(file: Path) -> dict[str, Tensors]:
    return {"64 new": decoder_feeds(file, 64, 0), "1 after 128": decoder_feeds(file, 1, 128)}


def decoder_feeds(file: Path, length: int, past: int) -> Tensors:
    """`length` tokens of prose, after `past` whose keys and values ONNX Runtime computes.

    On random ids or a random cache a trained decoder is ill-conditioned, and two right answers can be far apart.
    """
    ids = np.array([inputs.prose(file.with_name("tokenizer.json"), past + length)])
    graph_inputs = onnx.load(file, load_external_data=False).graph.input
    cache = {each.name: _empty_cache(file, each) for each in graph_inputs if each.name.startswith(_PAST)}

    def feeds(first: int, end: int) -> Tensors:
        known = {
            "input_ids": ids[:, first:end],
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(first, end)[None],
        }
        return {each.name: (known | cache)[each.name] for each in graph_inputs}

    if past:
        answer = onnx_runtime(file, 1)(feeds(0, past))
        cache = {name: answer[name.replace(_PAST, "present")] for name in cache}
    return feeds(past, past + length)


def _empty_cache(file: Path, past: onnx.ValueInfoProto) -> np.ndarray:
    _, heads, _, width = (size.dim_value for size in past.type.tensor_type.shape.dim)
    # The builder leaves the size of a head out of the graph.
    width = width or json.loads(file.with_name("genai_config.json").read_text())["model"]["decoder"]["head_size"]
    return np.zeros((1, heads, 0, width), np.float32)


def _in_halves(file: Path, feeds: Tensors, answer: Answer) -> str:
    return f"{require_close(answer, onnx_runtime(file, 1)(feeds), _HALF_TOLERANCE):.0e}"


def _as_written(file: Path, feeds: Tensors, answer: Answer) -> str:
    """Optimised, ONNX Runtime rounds the activations of such a file to eight bits, which the file does not allow."""
    return f"{require_close(answer, onnx_runtime(file, 1, optimise=False)(feeds)):.0e}"


def in_floats(file: Path) -> Run:
    """ONNX Runtime on a file that allows 8-bit activations, with that allowance taken out."""
    model = onnx.load(file)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    return onnx_runtime(model.SerializeToString(), 1)


def token_errors(answer: Answer, exact: Answer) -> np.ndarray:
    """In the first output: each token's distance from the exact one, over that one's length."""
    name = next(iter(exact))
    return (np.linalg.norm(answer[name] - exact[name], axis=-1) / np.linalg.norm(exact[name], axis=-1)).ravel()


def _as_near_the_float_answer(file: Path, feeds: Tensors, answer: Answer) -> str:
    exact = in_floats(file)(feeds)
    ours, theirs = (np.linalg.norm(token_errors(each, exact)) for each in (answer, onnx_runtime(file, 1)(feeds)))
    assert ours < 1.25 * theirs, f"it is {ours / theirs:.2f} times as far from the float answer as ONNX Runtime"
    return f"{ours / theirs:.2f} of its own"


def _within_the_peers_errors(file: Path, feeds: Tensors, answer: Answer) -> str:
    """One token of a decoder is often half or twice as far off as ONNX Runtime's, so a test compares many of them."""
    exact, passage = in_floats(file), decoder_feeds(file, 64, 0)
    ours = np.median(token_errors(answer, exact(feeds)))
    theirs = token_errors(onnx_runtime(file, 1)(passage), exact(passage))
    assert ours <= theirs.max(), f"its tokens are off by {ours:.1e}, and ONNX Runtime's by {theirs.max():.1e} at most"
    return f"{ours:.0e}"


def _exported(recipe: str, repository: str) -> Callable[[Path], None]:
    return partial(OPTIMUM.run, "tune_transformer.py", recipe, repository)


def _built(precision: str) -> Callable[[Path], None]:
    return partial(GENAI.run, "build_decoder.py", precision, SMOLLM)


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
    ToolFile("smollm-genai-int4", _built("int4"), _tokens, _within_the_peers_errors),
]
