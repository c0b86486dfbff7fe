"""`inferloom load`, `unload`, `list` and `describe`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from inferloom.cli import flags, layers, terminal
from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom.serving import sources
from inferloom_client import Client, ModelInfo
from inferloom_client.descriptors import UNKNOWN, Description, TensorDescriptor, signature, type_name


def load(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="An ONNX file or folder of models to upload, a hub or bucket address, or NAME=SOURCE.",
        ),
    ],
    on_server: Annotated[bool, flags.flag("--on-server", "Paths are the server's own, so upload nothing.")] = False,
    version: Annotated[int | None, flags.version_flag("The version to add or replace; by default the highest.")] = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Load models into a running server."""
    plan = [entry for text in source for entry in _plan(text, on_server, version)]
    with remote.connect(Client) as client, terminal.show_progress(terminal.console(stderr=True)) as shown:
        loaded = {name: client.load(name, place, version=number, progress=shown(name)) for name, number, place in plan}
    if as_json:
        terminal.print_json([{"name": name, **_description_json(description)} for name, description in loaded.items()])
        return
    for name, description in loaded.items():
        print(f"Loaded {name}")
        _print_description(description)
        if description.task:
            print(f"Task: {terminal.printable(_task(description))}")


def unload(
    model: flags.ModelName,
    version: Annotated[int | None, flags.version_flag("The version to unload; by default all.")] = None,
    delete_uploads: Annotated[
        bool, flags.flag("--delete-uploads", "Also delete its files, if they are a kept upload.")
    ] = False,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Stop serving a model."""
    with remote.connect(Client) as client:
        client.unload(model, version=version, delete_uploads=delete_uploads)
    if as_json:
        terminal.print_json({"name": model, "version": version})
    else:
        print(f"Unloaded {model}" + ("" if version is None else f" version {version}"))


def list_models(
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """List the models being served."""
    with remote.connect(Client) as client:
        models = client.list()
    if as_json:
        terminal.print_json([asdict(model) for model in models])
    elif not models:
        print("No model is loaded. Add one with: inferloom load model.onnx")
    else:
        rows = []
        for model in models:
            steps = terminal.count_steps(model.steps_by_backend)
            rows.append((model.name, model.version, steps if model.loaded else "not in memory", _task(model)))
        terminal.print_table(("Model", "Version", "Steps", "Task"), rows)


def describe(
    model: flags.ModelName,
    shape: flags.Shapes = None,
    format: flags.Formats = None,
    shape_profile: flags.ShapeProfile = None,
    show_layers: Annotated[
        bool, flags.flag("--layers", "List its layers: where each runs, and what was fused.")
    ] = False,
    graph: Annotated[Path | None, flags.flag("--graph", "Draw its layers in this Graphviz file.")] = None,
    version: Annotated[int | None, flags.version_flag("The version to describe; by default the highest.")] = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Show a model's inputs and outputs, its text task, and how many of its steps each back end runs."""
    with remote.connect(Client) as client:
        description = client.describe(
            model, flags.parse_shapes(shape), flags.parse_formats(format), shape_profile, version=version
        )
        versions = {each.version: each for each in client.list() if each.name == model}
        network = client.network(model, version=version) if show_layers or graph else None
    if network and graph:
        terminal.write_text(graph, layers.to_dot(network))
    found = versions.get(max(versions, default=0) if version is None else version)
    steps = found.steps_by_backend if found else {}
    if as_json:
        inside = layers.layers_json(network) if network and show_layers else {}
        terminal.print_json(_description_json(description) | {"steps_by_backend": steps} | inside)
    else:
        _print_description(description)
        if network and show_layers:
            layers.print_layers(network)
        print(f"\nTask: {terminal.printable(_task(description))}")
        print(f"Steps: {terminal.count_steps(steps)}")


def _plan(text: str, on_server: bool, version: int | None) -> list[tuple[str, int | None, Path | str]]:
    """The (name, version, source) of each call to `Client.load` that one argument stands for."""
    name, place = sources.split_name(text)
    location = sources.locate(place)
    if on_server or not isinstance(location, Path):
        return [(name or sources.default_name(location), version, place)]
    if not location.exists():
        raise NotFoundError(f"there is no file or folder {location}; for a path on the server, add --on-server")
    if version is not None:
        found = sources.find_model(name or sources.default_name(location), version, location)
    elif not (found := sources.expand([text])):
        raise InvalidArgumentError(f"{location} holds no models")
    return [(source.name, source.version, Path(str(source.location))) for source in found]


def _description_json(description: Description) -> dict[str, object]:
    def spell(descriptor: TensorDescriptor) -> dict[str, object]:
        return asdict(descriptor) | {"data_type": type_name(descriptor.data_type)}

    return {
        "inputs": list(map(spell, description.inputs)),
        "outputs": list(map(spell, description.outputs)),
        "task": description.task,
        "no_task_reason": description.no_task_reason,
        "slow_reason": description.slow_reason,
    }


def _task(model: ModelInfo | Description) -> str:
    if model.slow_reason:
        return f"{model.task}, slowly, since {model.slow_reason}"
    return model.task or (f"none, since {model.no_task_reason}" if model.no_task_reason else "not known")


def _print_description(description: Description) -> None:
    def row(descriptor: TensorDescriptor) -> tuple[object, ...]:
        return (
            ("optional " if descriptor.optional else "") + descriptor.io_mode.lower(),
            descriptor.tensor_name,
            signature(descriptor),
            descriptor.format,
            "?" if descriptor.stride is None else f"[{', '.join(map(_size, descriptor.stride))}]",
            _size(descriptor.size_in_bytes),
            descriptor.mem_placement,
        )

    headings = ("", "Tensor", "Type and shape", "Format", "Stride", "Bytes", "Memory")
    terminal.print_table(headings, map(row, description.inputs + description.outputs))


def _size(size: int) -> str:
    return "?" if size == UNKNOWN else str(size)
