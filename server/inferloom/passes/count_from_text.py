"""TfIdfVectorizer(Flatten(Tokenizer(text)))   ->   CountNgrams(text).

The tokens are then never padded to the longest text's, and no shape depends on them.
"""

import onnx_ir as ir

from inferloom.graph import sizes
from inferloom.graph.facts import fact, shape_of
from inferloom.ops.base import INTERNAL, Call, qualified_name
from inferloom.ops.tokens import TOKENISE
from inferloom.passes.base import DEFINES_SIZES, Context, fusing_rule, replace
from inferloom.passes.matching import is_free, made_by, operands


@fusing_rule("TfIdfVectorizer")
def count_from_text(counter: ir.Node, context: Context) -> str | None:
    (rows,) = operands(counter)
    flatten = made_by(rows, "Flatten")
    tokens = operands(flatten)[0] if flatten else rows
    tokeniser = tokens.producer()
    if tokeniser is None or qualified_name(tokeniser) != TOKENISE or not is_free(tokeniser):
        return None
    (text,), cutting, length = operands(tokeniser), Call(tokeniser), shape_of(tokens)[-1]
    if shape_of(rows) != (sizes.product(shape_of(text)), length):
        return "a row has the tokens of several texts"
    if cutting["mark"] or cutting["pad_value"] in Call(counter)["pool_strings"]:
        return "marks or padding may be counted"
    attributes = {**tokeniser.attributes, **counter.attributes}
    replace(counter.outputs[0], "CountNgrams", [text], attributes, [tokeniser, *filter(None, [flatten])], INTERNAL)

    if not _is_needed(tokens, rows, context):
        tokens.meta.pop(DEFINES_SIZES, None)
    return None


def _is_needed(tokens: ir.Value, rows: ir.Value, context: Context) -> bool:
    """Whether any size or guard but their own depends on how many tokens there are."""
    assert tokens.graph is not None
    used = [guard.condition for guard in context.guards]
    for value in (value for node in tokens.graph for value in node.outputs if value not in (tokens, rows)):
        known = fact(value)
        used += [*(known.shape or ()), *(() if known.sizes is None else known.sizes.flat)]
    is_private = all(len(value.uses()) == 1 and not value.is_graph_output() for value in (tokens, rows))
    return not is_private or sizes.as_symbol(shape_of(tokens)[-1]) in sizes.symbols_of(used)
