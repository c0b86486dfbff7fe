"""ONNX's node cases, on the reference back end alone and with the CPU's kernels before it."""

import collections
import re

import pytest

import inferloom
from tests.runtime.node_cases import check_node_case, node_cases
from tests.runtime.operator_page import NODE_COUNTS

PLACEMENTS = ("reference", "cpu,reference")

_EDGE = "an input or output of the graph is a sequence or an optional; only tensors are served"
_RANDOM = "it expects the draws of one particular generator, which ONNX does not specify"
_ROUNDING = "it expects, to one unit in the last place, a softmax that rounds to float16 at every step"
_LOST_DIGITS = "the graph takes the logarithm of a sum that rounds to 1, and expects the digits that were lost"

# A pattern of case names, the placements on which those cases fail, and why.
EXPECTED_FAILURES = [
    ("bernoulli.*", PLACEMENTS, _RANDOM),
    ("attention_4d_causal_fp16_expanded", PLACEMENTS, _ROUNDING),
    ("attention_4d_causal_fp16", ["reference"], _ROUNDING),
    (
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        PLACEMENTS,
        "ONNX Runtime gives our answer, not the expected one",
    ),
    ("logsoftmax_small_log_probability_float16.*expanded(_ver18)?", ["reference"], _LOST_DIGITS),
    ("logsoftmax_small_log_probability_float(32|64).*expanded(_ver18)?", PLACEMENTS, _LOST_DIGITS),
]

counts = collections.Counter()


def expected_failure(case, backends):
    if not all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output)):
        return _EDGE
    listed = (
        why for names, where, why in EXPECTED_FAILURES if backends in where and re.fullmatch(names, case.name[5:])
    )
    return next(listed, None)


def parameters():
    for backends in PLACEMENTS:
        for name, case in node_cases().items():
            reason = expected_failure(case, backends)
            marks = [pytest.mark.xfail(reason=reason, strict=True, raises=(inferloom.Error, AssertionError))]
            marks = marks if reason else []
            marks += [pytest.mark.slow] if backends == "reference" else []
            yield pytest.param(case, backends, id=f"{backends}-{name}", marks=marks)


@pytest.mark.parametrize(("case", "backends"), list(parameters()))
def test_node(case, backends):
    counts["tried", backends] += 1
    network = inferloom.load(case.model, backends=backends, threads=1)
    # Ten random bits are right by chance now and then, but not five times running.
    for _ in range(5 if expected_failure(case, backends) == _RANDOM else 1):
        check_node_case(network, case)
    counts["pass", backends] += 1
    counts["own", backends] += not any("onnx.reference" in step.kernel for step in network.steps)
    counts["compiled", backends] += all(step.backend == "cpu" for step in network.steps)


def test_as_many_cases_pass_as_the_docs_say():
    if counts["tried", "cpu,reference"] < len(node_cases()):
        pytest.skip("only some of the cases were run")
    found = {kind: counts[kind, "cpu,reference"] for kind in NODE_COUNTS}
    assert all(found[kind] >= stated for kind, stated in NODE_COUNTS.items()), f"{found}; the docs say {NODE_COUNTS}"
