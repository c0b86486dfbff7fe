"""Encoder-decoders, with the merged decoders that optimum exports."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy import Answer, require_close
from benchmarks.inputs import Tensors, noise
from benchmarks.peers import Run, onnx_runtime
from benchmarks.tools.base import ToolFile
from benchmarks.tools.environments import OPTIMUM

# "translate English to German: The house is wonderful.", for T5.
_SENTENCE = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]])
# Whisper's marks for: start, English, transcribe, no timestamps.
_PROMPT = np.array([[50258, 50259, 50359, 50363]])


def first_request(file: Path) -> Tensors:
    """With an empty cache, though the file gives a part of the cache the same length as the encoder's result."""
    config = json.loads(file.with_name("config.json").read_text())
    encode = onnx_runtime(file.with_name("encoder_model.onnx"), 1)
    if config["model_type"] == "t5":
        layers, heads, mask = config["num_decoder_layers"], config["num_heads"], np.ones_like(_SENTENCE)
        encoded = encode({"input_ids": _SENTENCE, "attention_mask": mask})
        feeds = {"input_ids": np.array([[config["decoder_start_token_id"]]]), "encoder_attention_mask": mask}
    else:
        layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
        encoded = encode(noise("input_features", 1, config["num_mel_bins"], 3000))
        feeds = {"input_ids": _PROMPT}
    parts = [f"{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    empty = np.zeros((1, heads, 0, config["d_model"] // heads), np.float32)
    feeds |= {f"past_key_values.{layer}.{part}": empty for layer in range(layers) for part in parts}
    return feeds | {"encoder_hidden_states": encoded["last_hidden_state"], "use_cache_branch": np.array([False])}


def greedy_requests(run: Run, feeds: Tensors) -> Iterator[Tensors]:
    """Each request after `feeds`, with the likeliest token and the cache that `run` gave for the one before."""
    while True:
        answer = run(feeds)
        # Only the first answer has the encoder's keys and values.
        renewed = ".decoder." if feeds["use_cache_branch"] else "present."
        cache = {name.replace("present", "past_key_values"): answer[name] for name in answer if renewed in name}
        feeds = feeds | cache | {"input_ids": answer["logits"][:, -1:].argmax(-1), "use_cache_branch": np.array([True])}
        yield feeds


def _workloads(file: Path) -> dict[str, Tensors]:
    later = greedy_requests(onnx_runtime(file, 1), first := first_request(file))
    return {"first token": first, "ninth token": [next(later) for _ in range(8)][-1]}


def _judge(file: Path, feeds: Tensors, answer: Answer) -> str:
    expected = onnx_runtime(file, 1)(feeds)
    return f"{require_close(answer, {name: array for name, array in expected.items() if array.size}):.0e}"


def _merged(name: str, repository: str, task: str) -> ToolFile:
    return ToolFile(name, lambda folder: OPTIMUM.run("export_seq2seq.py", repository, task, folder), _workloads, _judge)


FILES = [
    _merged("t5-merged", "google-t5/t5-small", "text2text-generation"),
    _merged("whisper-merged", "openai/whisper-tiny", "automatic-speech-recognition"),
]
