"""Times a library that has no server. Usage: time_generation.py LIBRARY FOLDER THREADS [PROPERTY=VALUE ...].

It reads lines of JSON, each with prompts and a count of tokens. It answers each with the seconds to the first and the
last token, and the first prompt's tokens.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Generator

import numpy as np

# It yields after each step, and returns every prompt's new tokens.
Steps = Callable[[list[list[int]], int], Generator[None, None, list[list[int]]]]


def onnxruntime_genai(folder: str, threads: int, properties: dict[str, str]) -> Steps:
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    options = {"intra_op_num_threads": threads, **properties}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)

    def steps(prompts: list[list[int]], count: int) -> Generator[None, None, list[list[int]]]:
        parameters, end = genai.GeneratorParams(model), len(prompts[0]) + count
        parameters.set_search_options(batch_size=len(prompts), do_sample=False, min_length=end, max_length=end)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            yield
        return [generator.get_sequence(row)[len(prompt) :].tolist() for row, prompt in enumerate(prompts)]

    return steps


def openvino_genai(folder: str, threads: int, properties: dict[str, str]) -> Steps:
    import openvino
    import openvino_genai as genai

    scheduling, numbers = genai.SchedulerConfig(), itertools.count()
    scheduling.cache_size = 1  # In gigabytes.
    scheduling.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(
        folder, scheduling, "CPU", {"INFERENCE_NUM_THREADS": threads, **properties}
    )

    def steps(prompts: list[list[int]], count: int) -> Generator[None, None, list[list[int]]]:
        greedy = genai.GenerationConfig(do_sample=False, ignore_eos=True, max_new_tokens=count)
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        handles = [pipeline.add_request(next(numbers), tensor, greedy) for tensor in tensors]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            # A long prompt takes several steps.
            if handles[0].can_read():
                yield
        return [handle.read_all()[0].generated_ids for handle in handles]

    return steps


def timed(steps: Steps, prompts: list[list[int]], count: int) -> tuple[float, float, list[int]]:
    start, times, running = time.perf_counter(), [], steps(prompts, count)
    try:
        while True:
            next(running)
            times.append(time.perf_counter() - start)
    except StopIteration as end:
        assert all(len(tokens) == count for tokens in end.value)
        return times[0], times[-1], end.value[0]


if __name__ == "__main__":
    library, folder, threads, *pairs = sys.argv[1:]
    load = {"onnxruntime-genai": onnxruntime_genai, "openvino-genai": openvino_genai}[library]
    loaded = load(folder, int(threads), dict(pair.split("=") for pair in pairs))
    for line in sys.stdin:
        print(json.dumps(timed(loaded, *json.loads(line))), flush=True)
