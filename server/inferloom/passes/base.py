"""What passes and fusing rules are, and the edits that they share."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from inferloom.graph.facts import Fact, Guard, fact, set_fact
from inferloom.graph.layers import layers_of, set_layers
from inferloom.graph.sizes import Known
from inferloom.graph.weights import from_numpy
from inferloom.registry import Table
from inferloom_client.steps import Fusion

# On a node: why its results' shapes cannot be worked out from its inputs' shapes.
UNDECIDED = "undecided"
# On a node: rules are to leave it alone.
APART = "apart"
# On a node: it is inside a composition, and gives none of the user's tensors.
IS_INNER = "is inner"
# On a value: its elements or dimensions give symbols their values, so it must exist as an array.
DEFINES_SIZES = "defines sizes"

# What gives every tensor its fact, what any back end needs, and what then makes a graph fast on one that compiles.
INFERRING = ("extend", "close_subgraphs", "prune", "infer_shapes")
ESSENTIAL = (*INFERRING, "keep_integers", "keep_packed", "recognise_half_norms", "fold_constants", "prune")
OPTIMISING = (
    *("fold_sizes", "merge_duplicates", "prune", "fuse", "prune"),
    *("tabulate_bytes", "prune", "page_cache", "narrow_rows", "encode_text", "prune"),
)


@dataclass
class Context:
    """What passes hand to each other and to the plan."""

    guards: list[Guard] = field(default_factory=list)
    # Without this, only what is certain is used: nothing is assumed, and a layer's shape error waits until it runs.
    optimise: bool = True
    # What folding one constant may take, and how often a loop may go round.
    max_bytes: int = 2**30
    max_iterations: int = 0
    # Shown each node before its results are worked out. It may fill in facts of the inputs, or give the results.
    complete: Callable[[ir.Node], list[Fact] | None] = lambda node: None
    # Whether a node that is defined by other operators is to be replaced by them.
    expands: Callable[[ir.Node], bool] = lambda node: True
    # Whether compositions may write the fused operators of compiled plans.
    may_fuse: bool = False
    # Whether a node goes to a back end that compiles subgraphs into the stage round them.
    compiles_into_stage: Callable[[ir.Node], bool] = lambda node: False
    # Whether a back end compiles the parts that could stand for a node, before any other takes the node whole.
    compiles_parts: Callable[[ir.Node, Sequence[ir.Node]], bool] = lambda node, parts: False
    # The Ifs that requests decide. With the sizes of an example, they are decided as for it, and those guards recorded.
    selected: frozenset[str] = frozenset()
    example: Known | None = None
    decisions: list[Guard] = field(default_factory=list)
    disabled_rules: frozenset[str] = frozenset()
    # Layers that no rule may fuse.
    apart: frozenset[str] = frozenset()
    fusions: list[Fusion] = field(default_factory=list)
    # Prototypes whose validators refuse this network, with their reasons.
    unfit: Mapping[str, str] = field(default_factory=dict)
    # Each may know the results of an operator that has no definition here.
    advisers: Sequence[Callable[[ir.Node], list[Fact] | None]] = ()
    # How many loops lie round the graph.
    loop_depth: int = 0


Pass = Callable[[ir.Graph, Context], object]
# Given a node, a rule rewrites the pattern round it if there is one. Of a near match it says what is wrong.
Rule = Callable[[ir.Node, Context], str | None]

PASSES: Table[Pass] = Table("pass")
# The passes of plugins, which every plan applies first.
EXTENSIONS: Table[Pass] = Table("pass")
RULES: Table[tuple[str, Rule]] = Table("fusing rule")

_Function = TypeVar("_Function", bound=Callable[..., str | None])


def graph_pass(function: _Function) -> _Function:
    PASSES.add(function.__name__, function)
    return function


def fusing_rule(op_type: str) -> Callable[[_Function], _Function]:
    """Register a rule to be tried at every node of one type."""

    def register(function: _Function) -> _Function:
        RULES.add(function.__name__, (op_type, function))
        return function

    return register


def apply_passes(graph: ir.Graph, names: Iterable[str], context: Context) -> None:
    for name in names:
        PASSES[name](graph, context)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Make `new` the tensor that has `old`'s name, facts and readers. The node that made `old` is left for pruning."""
    name = old.name
    old.name = f"{name} (replaced)"
    new.name = name
    set_fact(new, fact(old))
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def replace(
    old: ir.Value,
    op_type: str,
    inputs: Sequence[ir.Value],
    attributes: Mapping[str, Any],
    covered: Iterable[ir.Node],
    domain: str = "",
    version: int = 1,
) -> ir.Node:
    """Compute `old` by one new node, which inherits the trail of the `covered` ones."""
    last = old.producer()
    assert last is not None
    node = ir.node(op_type, inputs, attributes, domain=domain, version=version)
    set_layers(node, (name for each in (*covered, last) for name in layers_of(each)))
    last.append(node)
    substitute(old, node.outputs[0])
    return node


class Draft:
    """Adds nodes of operator set 21 beside `node`, after shapes have been inferred. They inherit the trail."""

    def __init__(self, node: ir.Node, covered: Iterable[ir.Node] = (), before: bool = False) -> None:
        self._node, self._last, self._before = node, node, before
        self._layers = [name for each in (*covered, node) for name in layers_of(each)]

    def constant(self, array: np.ndarray) -> ir.Value:
        assert self._node.graph is not None
        value = ir.Value(name=self._name(), const_value=from_numpy(array))
        set_fact(value, Fact.of(array))
        self._node.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        known: Fact,
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
    ) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, domain=domain, version=1 if domain else 21)
        set_layers(node, self._layers)
        node.outputs[0].name = self._name()
        set_fact(node.outputs[0], Fact(known.dtype, known.shape, sizes=known.sizes))
        (self._node.prepend if self._before else self._last.append)(node)
        self._last = node
        return node.outputs[0]

    def _name(self) -> str:
        return f"{self._layers[-1]} ({uuid.uuid4().hex})"
