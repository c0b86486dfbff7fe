"""Connects symbols, in place. Each function checks everything before it changes anything."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from inferloom.errors import InvalidArgumentError
from inferloom.ops.mutation import ASSIGN
from inferloom.symbol.nodes import Entry, Heads, Node, walk

_MOST_LISTED = 40


def compose(symbol: Heads, name: str, arguments: Sequence[Heads | None], keys: Sequence[str]) -> None:
    if keys and (len(keys) != len(arguments) or len(set(keys)) != len(keys)):
        raise InvalidArgumentError("arguments are all positional, or each has a keyword of its own")
    labels: Sequence[str | int] = keys or range(len(arguments))
    entries = [None if each is None else _argument(each, label) for label, each in zip(labels, arguments, strict=True)]
    nodes = list(dict.fromkeys(entry.node for entry in symbol.entries))
    if len(nodes) == 1 and nodes[0].is_atomic:
        _apply(nodes[0], name or nodes[0].name, entries, keys)
        symbol.entries = nodes[0].entries if len(symbol.entries) == 1 and nodes[0].output_count > 1 else symbol.entries
        return
    if len(nodes) == 1 and nodes[0].operator is None:
        raise InvalidArgumentError(f"{nodes[0].name!r} is a variable, which cannot be composed")
    if entries and not keys:
        raise InvalidArgumentError("a composed symbol takes keywords only, which name the variables to replace")
    named = symbol.only_node("naming") if name else None
    _replace(symbol, {key: entry for key, entry in zip(keys, entries, strict=True) if entry})
    if named:
        named.name = name


def add_control_deps(symbol: Heads, dependencies: Heads) -> None:
    if len(symbol.entries) != 1:
        raise InvalidArgumentError(f"the target of control dependencies has one output, not {len(symbol.entries)}")
    target, nodes = symbol.entries[0].node, [entry.node for entry in dependencies.entries]
    if target.operator is None:
        raise InvalidArgumentError(f"{target.name!r} is a variable, which does not run and so waits for nothing")
    require_composed(nodes)
    if target in (walk(dependencies.entries) if target.is_used else nodes):
        raise InvalidArgumentError(f"{target.name!r} would depend on itself")
    target.connect(target.inputs, [*target.controls, *nodes])


def require_composed(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.is_atomic:
            raise InvalidArgumentError(f"{node.name!r} is an atomic symbol; compose it first")


def listing(names: Iterable[str]) -> str:
    names = list(dict.fromkeys(names))
    return (", ".join(names[:_MOST_LISTED]) or "none") + ", ..." * (len(names) > _MOST_LISTED)


def _argument(symbol: Heads, label: str | int) -> Entry:
    if len(symbol.entries) != 1:
        raise InvalidArgumentError(f"argument {label!r} has {len(symbol.entries)} outputs; pick one, as in symbol[0]")
    require_composed([symbol.entries[0].node])
    return symbol.entries[0]


def _apply(node: Node, name: str, entries: list[Entry | None], keys: Sequence[str]) -> None:
    """Give an atomic symbol its inputs."""
    operator = node.operator
    assert operator is not None
    formals = operator.inputs
    if keys:
        if any(each.variadic for each in formals):
            raise InvalidArgumentError(f"{operator.name} takes any number of inputs, and so takes positionals only")
        _check_keys(keys, [each.name for each in formals], f"{operator.name} has no input")
        given = dict(zip(keys, entries, strict=True))
        entries = [given.get(each.name) for each in formals]
    entries = [*entries, *[None] * (len(formals) - len(entries))]
    for slot, formal in enumerate(formals):
        if entries[slot] is None and formal.required and not formal.variadic:
            entries[slot] = Entry(Node(None, f"{name}_{formal.name}"))
    while entries and entries[-1] is None:
        entries.pop()
    try:
        operator.check_counts([entry is not None for entry in entries], node.output_count)
    except ValueError as reason:
        raise InvalidArgumentError(f"{name!r}: {reason}") from None

    inputs = [entry and entry._replace(version=entry.node.writes) for entry in entries]
    if operator.name == ASSIGN:
        assert inputs[0] is not None
        variable = _mutable(inputs[0].node, name)
        variable.writes += 1
        inputs[0] = Entry(variable, 0, variable.writes)
    if operator.name == "Split":
        _count_parts(node, inputs)
    node.name, node.is_atomic = name, False
    node.connect(inputs, node.controls)


def _count_parts(node: Node, inputs: list[Entry | None]) -> None:
    """Split's number of outputs and its arguments each follow from the other."""
    if len(inputs) < 2 or inputs[1] is None:
        node.attributes = {"num_outputs": ir.AttrInt64("num_outputs", node.output_count)} | node.attributes
    elif node.output_count == 1 and (source := inputs[1].node).operator and source.operator.name == "Constant":
        lengths = source.attributes.get("value")
        node.output_count = max(lengths.as_tensor().size, 1) if lengths is not None else 1


def _mutable(node: Node, writer: str) -> Node:
    if node.operator is not None:
        raise InvalidArgumentError(f"{writer!r} cannot write to {node.name!r}: only a variable can be mutated")
    return node


def _check_keys(keys: Iterable[str], valid: Sequence[str], lack: str) -> None:
    known = set(valid)
    for key in keys:
        if key not in known:
            raise InvalidArgumentError(f"{lack} {key!r}; expected one of {listing(valid)}")


def _replace(symbol: Heads, given: Mapping[str, Entry]) -> None:
    nodes = walk(symbol.entries)
    require_composed(nodes)
    variables = [node for node in nodes if node.operator is None]
    _check_keys(
        given,
        [node.name for node in sorted(variables, key=lambda node: node.value is not None)],
        "there is no variable",
    )
    new = {node: given[node.name] for node in variables if node.name in given and given[node.name].node is not node}
    readers = [node for node in nodes if not new.keys().isdisjoint(node.before())]
    for node in readers:
        if node.written in new:
            _mutable(new[node.written].node, node.name)
    if loop := set(readers).intersection(walk(new.values())):
        names = listing(sorted(node.name for node in loop))
        raise InvalidArgumentError(
            f"the arguments depend on {names}, which would then depend on itself; compose a copy"
        )

    # The symbol's reads and writes keep their order, after those that the new variable already has.
    earlier = {old: entry.node.writes for old, entry in new.items()}

    def moved(entry: Entry | None) -> Entry | None:
        if entry is None or entry.node not in new:
            return entry
        target = new[entry.node]
        return target if target.node.operator else target._replace(version=earlier[entry.node] + entry.version)

    for node in readers:
        node.connect(map(moved, node.inputs), (new[each].node if each in new else each for each in node.controls))
    for old, entry in new.items():
        if entry.node.operator is None:
            entry.node.writes = max(entry.node.writes, earlier[old] + old.writes)
    symbol.entries = [new.get(entry.node, entry) for entry in symbol.entries]
