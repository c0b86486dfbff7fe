"""What streaming networks spend on control flow and on their state."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import inferloom
from benchmarks.accuracy import require_close
from benchmarks.inputs import Tensors
from benchmarks.peers import onnx_runtime
from benchmarks.report import Row, Section
from benchmarks.settings import Settings
from benchmarks.timing import alternate, seconds, speed_up
from inferloom_client import Client
from tests.server_process import serve

_HIDDEN, _BINS = 128, 64
_HEADS, _WIDTH, _STEPS = 4, 64, 200


def _model(text: str, **weights: tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        array = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:])) ** 0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def tiny_loop() -> onnx.ModelProto:
    return _model(
        """g (int64 rounds, float[1,8] x) => (float[1,8] y) {
        y = Loop(rounds, "", x) <body = b (int64 i, bool c, float[1,8] h) => (bool more, float[1,8] next) {
            more = Identity(c) p = MatMul(h, w) s = Add(p, x) next = Tanh(s) }> }""",
        w=(8, 8),
    )


def voice_detector() -> onnx.ModelProto:
    """One side for each sample rate. In each, an exporter's Ifs squeeze an axis and give the LSTM its first state."""

    def side(s: str, window: int) -> str:
        return f"""{s} () => (float[b,1] {s}voice, float[2,b,{_HIDDEN}] {s}next) {{
            {s}wave = Unsqueeze(samples, one)
            {s}bins = Conv<strides=[{window}]>({s}wave, {s}basis) {s}power = Abs({s}bins)
            {s}mixed = Conv({s}power, {s}mix) {s}features = Relu({s}mixed)
            {s}length = Shape<start=2>({s}features) {s}single = Equal({s}length, one)
            {s}flat = If({s}single) <
                then_branch = {s}a () => (float[] {s}squeezed) {{ {s}squeezed = Squeeze({s}features, two) }},
                else_branch = {s}b () => (float[] {s}same) {{ {s}same = Identity({s}features) }}>
            {s}sequence = Unsqueeze({s}flat, zero)
            {s}rows = Shape<end=1>(state) {s}has_state = Cast<to=9>({s}rows)
            {s}h, {s}c = If({s}has_state) <
                then_branch = {s}d () => (float[] {s}h1, float[] {s}c1) {{
                    {s}h0, {s}c0 = Split<num_outputs=2>(state)
                    {s}all, {s}h1, {s}c1 =
                        LSTM<hidden_size={_HIDDEN}>({s}sequence, {s}w, {s}r, "", "", {s}h0, {s}c0) }},
                else_branch = {s}e () => (float[] {s}h2, float[] {s}c2) {{
                    {s}all2, {s}h2, {s}c2 = LSTM<hidden_size={_HIDDEN}>({s}sequence, {s}w, {s}r) }}>
            {s}next = Concat<axis=0>({s}h, {s}c)
            {s}last = Squeeze({s}h, zero) {s}logit = MatMul({s}last, {s}head) {s}voice = Sigmoid({s}logit) }}"""

    weights = {}
    for s, window in (("wide", 128), ("narrow", 64)):
        weights |= {f"{s}basis": (_BINS, 1, window), f"{s}mix": (_HIDDEN, _BINS, 4), f"{s}head": (_HIDDEN, 1)}
        weights |= dict.fromkeys((f"{s}w", f"{s}r"), (1, 4 * _HIDDEN, _HIDDEN))
    return _model(
        f"""g (float[b,n] samples, float[k,b,{_HIDDEN}] state, int64 rate)
        => (float[b,1] voice, float[2,b,{_HIDDEN}] next)
        <int64 usual = {{16000}}, int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        is_wide = Equal(rate, usual)
        voice, next = If(is_wide) <then_branch = {side("wide", 128)}, else_branch = {side("narrow", 64)}> }}""",
        **weights,
    )


def frame(rate: int, batch: int) -> Tensors:
    random = np.random.default_rng(rate)
    samples = random.standard_normal((batch, 512 if rate == 16000 else 256), np.float32)
    return {"samples": samples, "state": random.random((2, batch, _HIDDEN), np.float32), "rate": np.array(rate)}


def growing_cache() -> onnx.ModelProto:
    """It appends to a cache of several heads, and reads back the row before."""
    model = _model(
        f"""g (float[{_HEADS},n,{_WIDTH}] x, float[{_HEADS},past,{_WIDTH}] cache) => (float[] y, float[] next)
        <int64[1] start = {{-2}}, int64[1] stop = {{-1}}, int64[1] axis = {{1}}> {{
        next = Concat<axis=1>(cache, x) row = Slice(next, start, stop, axis) y = Neg(row) }}"""
    )
    onnx.helper.set_model_props(model, {"inferloom.state": '{"cache": "next"}'})
    return model


def measure_control_flow(settings: Settings) -> Iterator[Row]:
    workloads = {
        "a Loop of 1,000 tiny rounds": (tiny_loop(), {"rounds": np.array(1000), "x": np.ones((1, 8), np.float32)}),
        "one frame of a voice detector": (voice_detector(), frame(16000, 1)),
    }
    for name, (model, feeds) in workloads.items():
        ours = inferloom.load(model, backends=settings.backends, threads=1, cache_dir=settings.cache_dir).run
        theirs = onnx_runtime(model.SerializeToString(), 1)
        require_close(ours(feeds), theirs(feeds))
        times = alternate({"ONNX Runtime": partial(theirs, feeds), "inferloom": partial(ours, feeds)}, settings.rounds)
        cells = {who: _microseconds(statistics.median(each)) for who, each in times.items()}
        yield {"workload": name, **cells, **speed_up(times["ONNX Runtime"], times["inferloom"])}


def measure_state(settings: Settings) -> Iterator[Row]:
    def rows(count: int) -> np.ndarray:
        return np.ones((_HEADS, count, _WIDTH), np.float32)

    def compare(how: str, start: Callable[[np.ndarray], object], step: Callable[[], object]) -> Row:
        means = []
        for size in (10**6, 10**8):
            start(rows(size // rows(1).nbytes))
            step()
            means.append(statistics.mean(seconds(step) for _ in range(_STEPS)))
        small, large = map(_microseconds, means)
        return {"through": how, "1 MB": small, "100 MB": large, "ratio": f"{means[1] / means[0]:.2f}"}

    with inferloom.load(growing_cache(), backends=settings.backends, cache_dir=settings.cache_dir).session() as session:

        def restart(first: np.ndarray) -> None:
            session.reset_state()
            for x in (first, rows(1)):
                session.set_input("x", x)
                session.run(["y"])

        yield compare("a session", restart, partial(session.run, ["y"]))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(growing_cache(), file := Path(folder, "cache.onnx"))
        with serve(file, "--max-message-bytes", "200MB") as server, Client(server.address) as client:
            infer = partial(client.infer, "cache", outputs=["y"], sequence_id=1)
            yield compare(
                "a served sequence", lambda x: infer({"x": x}, sequence_start=True), partial(infer, {"x": rows(1)})
            )


def _microseconds(time: float) -> str:
    return f"{time * 1e6:.0f} µs"


CONTROL_FLOW = Section(
    "Control flow",
    "On one thread, in process. Speed-up: ONNX Runtime's median time divided by ours.",
    measure_control_flow,
    (),
)
STATE = Section("A state that grows", f"The mean of {_STEPS} steps that each append one row.", measure_state, ())
