"""Facts for the results of an operator that has no definition here, so that the layers after it can be compiled.

They are the word of a back end that knows the operator, or else of the file. Neither is trusted: each is compared with
the real tensor on every run, and a request that shows one to be wrong takes the unoptimised plan.
"""

import onnx_ir as ir

from inferloom.graph.facts import Fact, declared
from inferloom.graph.sizes import symbol
from inferloom.ops.stand_ins import check_counts
from inferloom.passes.base import DEFINES_SIZES, UNDECIDED, Context


def foreign_results(node: ir.Node, context: Context) -> list[Fact]:
    check_counts(node)
    node.meta[UNDECIDED] = "it is not an operator of ONNX"
    told = next(filter(None, (ask(node) for ask in context.advisers)), None) or [Fact() for _ in node.outputs]
    results = []
    for value, advice, claim in zip(node.outputs, told, declared(list(node.outputs)), strict=True):
        # Files often keep the sizes of the example that they were exported with, so only their ranks are used.
        ranked = None if claim.shape is None else tuple(symbol() for _ in claim.shape)
        dtype = claim.dtype if advice.dtype is None else advice.dtype
        shape = ranked if advice.shape is None else advice.shape
        results.append(Fact(dtype, shape if context.optimise and dtype is not None else None))
        if value.name and results[-1].shape is not None:
            # Otherwise a Shape of it could be folded, and the tensor never made or compared.
            value.meta[DEFINES_SIZES] = True
    return results
