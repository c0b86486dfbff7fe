"""Writes docs/operators.md from the tables that the runtime itself reads. With --check it says whether that is stale."""

# ruff: noqa: E501

import sys
from pathlib import Path

import onnx
from onnx.defs import OpSchema

from inferloom.backends.lowering.base import LOWERINGS
from inferloom.ops.base import OPERATORS
from inferloom.ops.composing import COMPOSITIONS
from inferloom.ops.contrib.base import CONTRIB
from inferloom.ops.counting import HALVES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

# test_nodes.py fails if fewer cases than these pass.
NODE_COUNTS = {"tried": 2228, "pass": 2179, "own": 2077, "compiled": 1652}

_HEAD = """\
# Operators

<!-- Written by `make operators`. -->

Each layer runs on the first back end that takes it. `network.steps` shows where every layer of a network went and, for
one that a back end refused, why. [ONNX](onnx.md) says how the less obvious operators behave.

## ONNX's node tests

Of the {tried:,} node cases of onnx 1.24, with the back ends `cpu,reference` and each case's own tolerances:

| | Cases |
|---|---|
| Pass | {pass:,} |
| Pass without `onnx.reference` | {own:,} |
| Pass with every step compiled | {compiled:,} |

`pytest tests/runtime/test_nodes.py` runs them, and `-rx` lists the rest, each with its reason.

## How to read the tables

| Entry | Meaning |
|---|---|
| kernel | Compiled, from one description for both `cpu` and `cuda`. A layer is refused if it has strings or numbers narrower than a byte, 8-bit floats, an attribute that the kernel lacks, or an input whose rank is only known at run time. |
| expanded | Replaced at load by other operators, which are placed one by one. |
| known at load | Folded, or worked out from the shapes of the request. |
| staged | Each subgraph has a plan of its own, whose layers are placed one by one. |
| NumPy | inferloom's own definition. |
| `onnx.reference` | The onnx package's implementation, which can be slow. It also takes the operators that changed in set 7 from older files, and the attributes that a definition lacks. |
"""
_CONTRIB = """\
## ONNX Runtime's operators

These are expanded at load, on every back end. One with an input or an attribute that inferloom lacks is refused with
that reason, and [goes to ONNX Runtime](plugins.md) if it is installed.
"""
_DOMAINS = {"": "The default domain", "ai.onnx.ml": "ai.onnx.ml", "inferloom": "inferloom"}


def _is_borrowed(schema):
    from onnx.reference import ops
    from onnx.reference.ops import aionnxml

    try:
        return bool((aionnxml if schema.domain else ops).load_op(schema.domain, schema.name, None))
    except (NotImplementedError, ValueError, RuntimeError):
        return False


def _placements(schema):
    name = f"{schema.domain}.{schema.name}".lstrip(".")
    if name in ("If", "Loop", "Scan"):
        return "staged", "staged"
    if name in OPERATORS:
        return "kernel" if name in LOWERINGS or name in HALVES else "known at load" if name in (
            "Constant",
            "Shape",
            "Size",
        ) else "", "NumPy"
    if name in COMPOSITIONS or schema.has_function or schema.has_context_dependent_function:
        return "expanded", "expanded"
    if name in ("ai.onnx.ml.CastMap", "ai.onnx.ml.DictVectorizer"):  # They read maps, which no request can hold.
        return "", ""
    return "", "`onnx.reference`" if schema.domain != "inferloom" and _is_borrowed(schema) else ""


def _signature(schema):
    def slots(formal):
        marks = {OpSchema.FormalParameterOption.Optional: "?", OpSchema.FormalParameterOption.Variadic: "..."}
        return ", ".join(f"`{each.name}{marks.get(each.option, '')}`" for each in formal)

    def attribute(name, each):
        if not each.default_value.type:
            return f"`{name}`"
        value = onnx.helper.get_attribute_value(each.default_value)
        return f"`{name}={value.decode() if isinstance(value, bytes) else f'{value:g}' if isinstance(value, float) else value}`"

    rows = {"Inputs": slots(schema.inputs), "Outputs": slots(schema.outputs)}
    rows["Attributes"] = ", ".join(attribute(*pair) for pair in sorted(schema.attributes.items()))
    return [f"### {schema.name}", "", schema.doc, "", *(f"- {key}: {row}" for key, row in rows.items() if row), ""]


def page():
    lines = [_HEAD.format(**NODE_COUNTS)]
    for domain, title in _DOMAINS.items():
        schemas = sorted(
            (each for each in onnx.defs.get_all_schemas() if each.domain == domain), key=lambda each: each.name
        )
        if domain == "inferloom":
            schemas = [each for each in schemas if f"{domain}.{each.name}" in {*OPERATORS, *COMPOSITIONS}]
        lines += [f"## {title}", "", "| Operator | cpu and cuda | reference |", "|---|---|---|"]
        lines += [
            "| {} | {} | {} |".format(each.name, *(cell or "no" for cell in _placements(each))) for each in schemas
        ]
        lines += ["", *(line for each in schemas if domain == "inferloom" for line in _signature(each))]
    lines += [_CONTRIB, *(f"- {name}" for name in sorted(CONTRIB)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit(f"{PAGE.name} is stale; run `make operators`")
