"""Arm NN's layers that rearrange or route tensors and that ONNX lacks, as compositions."""

from typing import Any

import numpy as np
from onnx.defs import OpSchema

from inferloom.graph import sizes
from inferloom.ops.base import Call
from inferloom.ops.composing import Wire, Writer, composes
from inferloom.ops.domain import declare

_INT, _INTS = OpSchema.AttrType.INT, OpSchema.AttrType.INTS
_END = 2**63 - 1


@composes(declare("Stack", "Joins tensors of one shape along a new axis.", "inputs*", "output", axis=0))
def _stack(g: Writer, call: Call, *parts: Wire) -> Wire:
    return g.Concat(*(g.Unsqueeze(part, [call["axis"]]) for part in parts), axis=call["axis"])


@composes(declare("Rank", "The number of axes, as an int32 scalar.", "input", "output"))
def _rank(g: Writer, call: Call, x: Wire) -> Wire:
    return g.Size(g.Shape(x)).to(np.int32)


@composes(declare("Permute", "Moves input axis i to output axis mappings[i].", "input", "output", mappings=_INTS))
def _permute(g: Writer, call: Call, x: Wire) -> Wire:
    return x.transposed(*np.argsort(call.axes(call["mappings"], len(call["mappings"]))).tolist())


_SHUFFLE = "Splits an axis into `groups` parts and interleaves them."


@composes(declare("ChannelShuffle", _SHUFFLE, "input", "output", groups=_INT, axis=1))
def _shuffle(g: Writer, call: Call, x: Wire) -> Wire:
    axis, groups = call.axis(call["axis"], x.rank), call["groups"]
    call.require(int(groups > 0), "it has {} groups", groups)
    split = x.reshaped(g.Shape(x, end=axis), groups, x.size(axis) / groups, g.Shape(x, start=axis + 1))
    return split.transposed(*range(axis), axis + 1, axis, *range(axis + 2, x.rank + 1)).reshaped(g.Shape(x))


def _blocks(call: Call, x: Wire, margins: str) -> tuple[list[int], list[int], list[int]]:
    """For each axis after the batch: its block, and the margins before and after it. Channels have blocks of 1."""
    blocks, amounts = call["block_shape"], call[margins]
    amounts = amounts if any(amounts) else [0, 0] * len(blocks)
    call.require(int(call["data_layout"] in ("NCHW", "NHWC")), "its data_layout must be NCHW or NHWC")
    fits = x.rank == len(blocks) + 2 and len(amounts) == 2 * len(blocks) and min(blocks) > 0 and min(amounts) >= 0
    call.require(int(fits), f"blocks of {{}} with the {margins} {{}} do not fit shape {{}}", blocks, amounts, x.shape)

    def with_channels(spatial: list[int], channel: int) -> list[int]:
        return [channel, *spatial] if call["data_layout"] == "NCHW" else [*spatial, channel]

    return with_channels(blocks, 1), with_channels(amounts[::2], 0), with_channels(amounts[1::2], 0)


_TO_BATCH = "Pads the spatial axes (before and after for each in turn), and moves each block's places to the batch."
_TO_SPACE = "The inverse of SpaceToBatchNd."


@composes(declare("SpaceToBatchNd", _TO_BATCH, "input", "output", block_shape=_INTS, pads=[0], data_layout="NCHW"))
def _space_to_batch(g: Writer, call: Call, x: Wire) -> Wire:
    blocks, before, after = _blocks(call, x, "pads")
    padded = g.Pad(x, [0, *before, 0, *after]) if any(before + after) else x
    counts = [padded.size(axis) / block for axis, block in enumerate(blocks, 1)]
    split = padded.reshaped(x.size(0), *(each for pair in zip(counts, blocks, strict=True) for each in pair))
    moved = split.transposed(*range(2, 2 * x.rank - 1, 2), 0, *range(1, 2 * x.rank - 1, 2))
    return moved.reshaped(x.size(0) * sizes.product(blocks), *counts)


@composes(declare("BatchToSpaceNd", _TO_SPACE, "input", "output", block_shape=_INTS, crops=[0], data_layout="NCHW"))
def _batch_to_space(g: Writer, call: Call, x: Wire) -> Wire:
    blocks, before, after = _blocks(call, x, "crops")
    batch, count = x.size(0) / sizes.product(blocks), len(blocks)
    split = x.reshaped(*blocks, batch, g.Shape(x, start=1))
    moved = split.transposed(count, *(each for axis in range(count) for each in (count + 1 + axis, axis)))
    whole = moved.reshaped(batch, g.Shape(x, start=1) * blocks)
    return g.Pad(whole, [-amount for amount in (0, *before, 0, *after)]) if any(before + after) else whole


@composes(
    declare(
        "StridedSlice",
        "NumPy's indexing, as TensorFlow encodes it: bit i of a mask is about entry i of begin, end and stride.",
        "input",
        "output",
        **dict.fromkeys(("begin", "end", "stride"), _INTS),
        **dict.fromkeys(("begin_mask", "end_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask"), 0),
    )
)
def _strided_slice(g: Writer, call: Call, x: Wire) -> Wire:
    def has(mask: str, entry: int) -> bool:
        return bool(call[f"{mask}_mask"] >> entry & 1)

    entries = list(zip(call["begin"], call["end"], call["stride"], strict=True))
    ellipses = sum(has("ellipsis", entry) for entry in range(len(entries)))
    skipped = x.rank - sum(not has("ellipsis", entry) and not has("new_axis", entry) for entry in range(len(entries)))
    call.require(int(ellipses <= 1 and skipped >= 0), "its entries do not fit shape {}", x.shape)
    axis = 0
    for entry, (begin, end, stride) in enumerate(entries):
        if has("ellipsis", entry):
            axis += skipped
        elif has("new_axis", entry):
            x, axis = g.Unsqueeze(x, [axis]), axis + 1
        elif has("shrink_axis", entry):
            index = (0 if stride > 0 else -1) if has("begin", entry) else begin
            x = g.Gather(x, index, axis=axis)
        else:
            first, last = (0, _END) if stride > 0 else (-1, -_END)
            x = x.cut(axis, first if has("begin", entry) else begin, last if has("end", entry) else end, stride)
            axis += 1
    return x


_SWITCH = """Starts two branches. A layer that reads one, and that only a Merge on the same condition needs, runs only
if that branch is taken."""


@composes(declare("Switch", _SWITCH, "input condition", "if_false if_true"))
def _switch(g: Writer, call: Call, x: Wire, condition: Wire) -> list[Wire]:
    return [x, x]


@composes(
    declare(
        "Merge", "Ends the branches of a Switch with the one that was taken.", "condition if_true if_false", "output"
    )
)
def _merge(g: Writer, call: Call, condition: Wire, if_true: Wire, if_false: Wire) -> Any:
    taken, other = (g.subgraph(0, lambda side=side: [side]) for side in (if_true, if_false))
    return g.If(condition, then_branch=taken, else_branch=other)
