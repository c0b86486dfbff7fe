"""SmolLM2 on llama-server, onnxruntime-genai and OpenVINO GenAI, each behind the same timed call.

`python -m benchmarks.generation_peers` only installs them and converts the model, which takes some minutes.
"""

import json
import os
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks import programs, text_peers
from benchmarks.tools.base import Environment
from benchmarks.tools.environments import GENAI, OPENVINO
from benchmarks.tools.language import SMOLLM

STREAMS = 8
_LONGEST_TEXT = 2304


class Timing(NamedTuple):
    """Seconds to the first and to the last token of any stream, and the first stream's tokens."""

    first: float
    last: float
    tokens: list[int]


# Makes so many greedy tokens after each of some prompts of one length, all at once.
Generate = Callable[[list[list[int]], int], Timing]


def contestants(precision: str, threads: int) -> dict[str, AbstractContextManager[Generate]]:
    """`precision` is fp32 or int4."""
    openvino = partial(_library, OPENVINO, "openvino-genai", _for_openvino() / precision, threads)
    found = {
        "llama-server": _llama_server(_for_llama() / f"{precision}.gguf", threads),
        "onnxruntime-genai": _library(GENAI, "onnxruntime-genai", _for_genai(precision), threads),
    }
    # Left to itself, OpenVINO computes in BF16 where the processor can, and keeps its cache in eight bits.
    if precision == "fp32":
        return found | {"OpenVINO GenAI": openvino("INFERENCE_PRECISION_HINT=f32", "KV_CACHE_PRECISION=f32")}
    return found | {"OpenVINO GenAI": openvino(), "OpenVINO GenAI, no BF16": openvino("INFERENCE_PRECISION_HINT=f32")}


def served(stream: Callable[[list[int], int], Iterable[list[int]]]) -> Generate:
    """`stream` asks a server about one prompt, and yields tokens as they arrive."""

    def read(prompt: list[int], count: int) -> list[tuple[float, int]]:
        return [(time.perf_counter(), token) for tokens in stream(prompt, count) for token in tokens]

    def generate(prompts: list[list[int]], count: int) -> Timing:
        with ThreadPoolExecutor(len(prompts)) as clients:
            start = time.perf_counter()
            answers = list(clients.map(partial(read, count=count), prompts))
        times = [moment - start for answer in answers for moment, _ in answer]
        return Timing(min(times), max(times), [token for _, token in answers[0]])

    return generate


@contextmanager
def _llama_server(file: Path, threads: int) -> Iterator[Generate]:
    def stream(prompt: list[int], count: int) -> Iterator[list[int]]:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "top_k": 1, "ignore_eos": True}
        body |= {"stream": True, "cache_prompt": False, "return_tokens": True}
        with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as reply:
            for event in (json.loads(line.removeprefix(b"data:")) for line in reply if line.strip()):
                yield event["tokens"]
        # It does not send a token that ends inside a character.
        assert event["tokens_predicted"] == count, event

    with text_peers.llama_server(file, threads, STREAMS, _LONGEST_TEXT) as url:
        yield served(stream)


@contextmanager
def _library(environment: Environment, *arguments: object) -> Iterator[Generate]:
    def generate(prompts: list[list[int]], count: int) -> Timing:
        assert worker.stdout
        print(json.dumps([prompts, count]), file=worker.stdin, flush=True)
        return Timing(*json.loads(worker.stdout.readline()))

    command = environment.command("time_generation.py", *arguments)
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | text_peers.OFFLINE) as worker:
        yield generate


def _original() -> str:
    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def _for_llama() -> Path:
    def convert(folder: Path) -> None:
        text_peers.convert_to_gguf(GENAI.python(), _original(), floats := folder / "fp32.gguf")
        programs.run(text_peers.llama_program("llama-quantize"), floats, folder / "int4.gguf", "Q4_0")

    return programs.once("smollm-gguf", [SMOLLM, *GENAI.requirements], convert)


def _for_genai(precision: str) -> Path:
    """Unlike the builder's default, which inferloom is given, it computes logits for the last token alone."""
    build = partial(GENAI.run, "build_decoder.py", "--option", "prune_lm_head=true", precision, SMOLLM)
    return programs.once(f"smollm-pruned-{precision}", [SMOLLM, *GENAI.requirements], build)


def _for_openvino() -> Path:
    def convert(folder: Path) -> None:
        command = OPENVINO.command("convert_for_openvino.py", _original(), folder)
        programs.run("env", *map("=".join, text_peers.OFFLINE.items()), *command)

    return programs.once("smollm-openvino", [SMOLLM, *OPENVINO.requirements], convert)


if __name__ == "__main__":
    for each in ("fp32", "int4"):
        contestants(each, 1)
