"""What `inferloom describe` says of a network's inside: tables of layers and fusions, and a Graphviz drawing."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from inferloom.cli import terminal
from inferloom_client._network import RemoteNetwork
from inferloom_client.layers import INPUT_OP, Layer

_COLOURS = ("#cfe8ff", "#ffe3b3", "#d4f0d0", "#f3d1f4", "#ffd0d0")


def layers_json(network: RemoteNetwork) -> dict[str, Any]:
    numbers = _step_numbers(network)
    return {
        "layers": [
            {
                "name": layer.name,
                "op": layer.op,
                "domain": layer.domain,
                "backend": layer.backend,
                "steps": numbers.get(layer.name, []),
                "inputs": [slot.tensor for slot in layer.input_slots],
                "outputs": [slot.tensor for slot in layer.output_slots],
            }
            for layer in network.layers
        ],
        "steps": [asdict(step) for step in network.steps],
        "fusions": [asdict(fusion) for fusion in network.fusions],
    }


def print_layers(network: RemoteNetwork) -> None:
    """Layers that have the same step number were fused."""
    steps, numbers = network.steps, _step_numbers(network)

    def row(layer: Layer) -> tuple[str, ...]:
        own = numbers.get(layer.name, [])
        kernels = ", ".join(dict.fromkeys(steps[number].kernel for number in own))
        others = {name for number in own for name in steps[number].layers} - {layer.name}
        notes = [*dict.fromkeys(steps[number].reason for number in own if steps[number].reason)]
        notes += [f"fused with {len(others)} more"] * bool(others)
        if not own and layer.op != INPUT_OP:
            notes.append("needs no step")
        return layer.name, _operator(layer), layer.backend or "", ",".join(map(str, own)), kernels, "; ".join(notes)

    print()
    terminal.print_table(("Layer", "Operator", "Back end", "Step", "Kernel", "Note"), map(row, network.layers))
    if fusions := network.fusions:
        print()
        rows = ((each.rule, each.layer, "fired" if each.fired else f"did not fire: {each.reason}") for each in fusions)
        terminal.print_table(("Rule", "Layer", "Outcome"), rows)


def to_dot(network: RemoteNetwork) -> str:
    """Each back end has a colour, and the layers that one step fuses share a box."""
    return "\n".join([f"digraph {_quote(network.name)} {{", *(f"  {line}" for line in _statements(network)), "}\n"])


def _statements(network: RemoteNetwork) -> Iterator[str]:
    steps, numbers = network.steps, _step_numbers(network)
    colours = dict(zip(dict.fromkeys(step.backend for step in steps), itertools.cycle(_COLOURS), strict=False))
    yield 'node [shape=box, style="rounded,filled", fontname="sans-serif", fontsize=10];'
    groups: dict[int, list[str]] = {}
    for layer in network.layers:
        label = _quote(layer.name, " on ".join(filter(None, (_operator(layer), layer.backend))))
        yield f'n{layer.guid} [label={label}, fillcolor="{colours.get(layer.backend or "", "white")}"];'
        if own := numbers.get(layer.name):
            groups.setdefault(own[-1], []).append(f"n{layer.guid};")
    for number, members in groups.items():
        if len(members) > 1:
            label = _quote(f"step {number}: {steps[number].kernel}")
            yield f"subgraph cluster_{number} {{ label={label}; style=dashed; fontsize=10; {' '.join(members)} }}"
    for layer in network.layers:
        yield from (f"n{layer.guid} -> n{reader.guid};" for reader in network.acceptors(layer))


def _step_numbers(network: RemoteNetwork) -> dict[str, list[int]]:
    numbers: dict[str, list[int]] = {}
    for number, step in enumerate(network.steps):
        for name in step.layers:
            numbers.setdefault(name, []).append(number)
    return numbers


def _operator(layer: Layer) -> str:
    return f"{layer.domain}.{layer.op}" if layer.domain else layer.op


def _quote(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities in a quoted label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(terminal.printable(line).translate(escapes) for line in lines) + '"'
