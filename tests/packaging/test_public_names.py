"""Outside programs are written against these names and numbers. Add to the lists; never change or remove an entry."""

import inspect
import subprocess
import sys
from pathlib import Path

import typer.main

import inferloom
import inferloom.plugins
import inferloom_client
from inferloom.cli.commands import app
from inferloom.serving.metrics import Metrics
from inferloom_client._network import RemoteNetwork
from inferloom_client._registry import RemoteRegistry
from inferloom_client._workspace import Workspace
from inferloom_client.v1 import graph_pb2, inference_pb2, network_pb2, registry_pb2, tensor_pb2, text_pb2
from tests.server import graphs

PINNED = Path(__file__).with_name("public_names.txt")
WITH = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def python_names():
    for package in (inferloom, inferloom.onnx_backend, inferloom.symbol, inferloom_client):
        for name in package.__all__:
            assert getattr(package, name)
            yield f"python {package.__name__}.{name}"
    for kind in (inferloom.symbol.Symbol, inferloom.symbol.Graph):
        yield from (f"python {kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_"))


def arguments(name, function):
    """Each with its position, unless it is only a keyword, and with its default."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        place = {each.POSITIONAL_OR_KEYWORD: f" at {position}", each.POSITIONAL_ONLY: f" only at {position}"}
        yield f"argument {name} {each.replace(annotation=each.empty)}{place.get(each.kind, '')}"


def call_names():
    """Some attributes exist only on an instance."""
    yield from arguments("inferloom.load", inferloom.load)
    for made in (inferloom_client.Client, inferloom_client.AsyncClient, inferloom_client.TLS):
        yield from arguments(made.__name__, made)
    network = inferloom.load(graphs.scale(2), backends=["reference"])
    clients = (inferloom_client.Client, inferloom_client.AsyncClient, RemoteNetwork, RemoteRegistry, Workspace)
    for owner in (network, network.session(), *clients):
        kind = owner if isinstance(owner, type) else type(owner)
        for member in (each for each in dir(owner) if not each.startswith("_") or each in WITH):
            yield f"python {(name := f'{kind.__name__}.{member}')}"
            if inspect.isfunction(function := getattr(kind, member, None)) and member not in WITH:
                yield from arguments(name, function)
                if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                    yield f"async {name}"


def plugin_names():
    for name in inferloom.plugins.__all__:
        yield f"plugin {name}"
        for member, function in inspect.getmembers(getattr(inferloom.plugins, name), inspect.isfunction):
            if not member.startswith("_"):
                yield f"plugin {name}.{member}"
                keywords = list(inspect.signature(function).parameters)[1:] if name == "Registry" else []
                yield from (f"plugin {name}.{member} {each}" for each in keywords)


def command_names():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))


def wire_names():
    for file in (
        each.DESCRIPTOR for each in (graph_pb2, inference_pb2, network_pb2, registry_pb2, tensor_pb2, text_pb2)
    ):
        for service in file.services_by_name.values():
            yield from (f"rpc {method.full_name}" for method in service.methods)
        for outer in file.message_types_by_name.values():
            for message in (outer, *(each for each in outer.nested_types if not each.GetOptions().map_entry)):
                name = message.full_name.removeprefix(f"{file.package}.")
                yield from (f"field {name}.{field.name} = {field.number}" for field in message.fields)
        for enum in file.enum_types_by_name.values():
            yield from (f"enum {value.name} = {value.number}" for value in enum.values)


def metric_names():
    families = Metrics().registry.collect()
    return [f"metric {family.name} {family.type}" for family in families if family.name.startswith("inferloom_")]


def public_names():
    return sorted([*python_names(), *call_names(), *plugin_names(), *command_names(), *wire_names(), *metric_names()])


def test_the_public_names_are_those_pinned():
    assert public_names() == PINNED.read_text().splitlines()


def test_importing_the_packages_loads_neither_grpc_nor_the_compiler():
    code = "import sys, inferloom, inferloom_client; print(*{'grpc', 'onnx', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
