"""Named rewrites of a graph, and the order in which a plan applies them. Importing this registers them."""

from inferloom.passes import (
    close_subgraphs,
    composed,
    extend,
    fold_constants,
    fold_sizes,
    fuse,
    infer_shapes,
    keep_integers,
    narrow_rows,
    open_batch_norm,
    prune,
    recognise_attention,
    recognise_gelu,
    recognise_group_norm,
    recognise_layer_norm,
    skip_reshapes,
)

__all__ = [
    "close_subgraphs",
    "composed",
    "extend",
    "fold_constants",
    "fold_sizes",
    "fuse",
    "infer_shapes",
    "keep_integers",
    "narrow_rows",
    "open_batch_norm",
    "prune",
    "recognise_attention",
    "recognise_gelu",
    "recognise_group_norm",
    "recognise_layer_norm",
    "skip_reshapes",
]

# What any back end needs, and then what makes a graph fast on one that compiles.
ESSENTIAL = ("extend", "close_subgraphs", "prune", "infer_shapes", "keep_integers", "fold_constants", "prune")
OPTIMISING = ("fold_sizes", "prune", "fuse", "prune", "narrow_rows", "prune")
