"""CorrectLayout: x(NHWC) -> Relu -> Conv   ->   x(NHWC) -> Relu -> Transpose(NCHW) -> Conv.

The attribute `layout` says how a variable or a node's result is arranged. ONNX's operators count axes with channels
first, so that is what each is given, except a pointwise one, which keeps the layout of its first input where it can.
"""

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.graph.layers import label
from inferloom.graph.marks import notes_of
from inferloom.graph.ordering import Member, Ordered, entries_of
from inferloom.graph.variables import dimensions_of
from inferloom.ops.base import OPERATORS, qualified_name
from inferloom.ops.mutation import is_write
from inferloom.passes.composed.base import Adapters, ComposedContext, composed_pass

# ONNX's order: batch or filters, channels, then space.
_AXES = "NOCIDHW"
# Their result has the axes of their first input.
_KEEPING = ("Conv", "Pool", "Normalization", "Softmax", "Resize", "Pad", "Concat", "Slice", "Split", "LRN", "Dropout")


@composed_pass("CorrectLayout", provides=("layout",))
def correct_layout(graph: ir.Graph, context: ComposedContext) -> None:
    layouts: dict[ir.Value, str] = {}
    adapters = Adapters(graph)
    for member in Ordered(graph).members:
        result = _stated(member)
        # A Transpose that states its result's layout has been written for the one that it is given.
        if isinstance(member, ir.Node) and not (result and member.op_type == "Transpose"):
            wanted, found = _wanted(member, layouts, result)
            if result and found and found != result:
                raise InvalidArgumentError(f"{label(member)} has the layout {result!r}, but its result is {found}")
            result = result or found
            for slot, (value, layout) in enumerate(zip(member.inputs, wanted, strict=True)):
                if value is not None and layout is not None and layouts[value] != layout:
                    if is_write(member) and slot == 0:
                        raise InvalidArgumentError(
                            f"{label(member)}: its value needs a layout, as its variable has one"
                        )
                    order = [layouts[value].index(axis) for axis in layout]
                    transform = adapters.insert(member, slot, layout, "Transpose", {"layout": layout}, perm=order)
                    layouts[transform.outputs[0]] = layout
        if result is not None:
            layouts |= dict.fromkeys(entries_of(member), result)
    context.attributes["layout"] = [layouts.get(value) for value in Ordered(graph).entries]


def _stated(member: Member) -> str | None:
    layout = notes_of(member).get("layout")
    if layout is None:
        return None
    shape = dimensions_of(member) if isinstance(member, ir.Value) else None
    if (
        not set(layout) <= set(_AXES)
        or len(set(layout)) != len(layout)
        or (shape is not None and len(shape) != len(layout))
    ):
        raise InvalidArgumentError(f"{member.name!r} has the layout {layout!r}; expected one of {_AXES} for each axis")
    return layout


def _wanted(node: ir.Node, layouts: dict[ir.Value, str], stated: str | None) -> tuple[list[str | None], str | None]:
    """The layout that each input must have, and the results'."""
    given = [None if value is None else layouts.get(value) for value in node.inputs]
    first = next(filter(None, given), None)
    if first and stated and sorted(first) == sorted(stated):
        first = stated
    operator = OPERATORS.get(qualified_name(node))
    is_pointwise = is_write(node) or node.op_type == "Identity" or (operator is not None and operator.is_pointwise)
    if (
        first
        and is_pointwise
        and all(
            sorted(layout) == sorted(first) if layout else value is None or _is_one_element(value)
            for value, layout in zip(node.inputs, given, strict=True)
        )
    ):
        return [layout and first for layout in given], first
    standard = [layout and "".join(sorted(layout, key=_AXES.index)) for layout in given]
    if is_pointwise:
        return standard, max(filter(None, standard), key=len, default=None)
    return standard, standard[0] if standard and any(word in node.op_type for word in _KEEPING) else None


def _is_one_element(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is None:
        return dimensions_of(value) in ((), (1,))
    constant = producer.attributes.get("value") if producer.op_type == "Constant" else None
    return constant is not None and constant.as_tensor().size == 1
