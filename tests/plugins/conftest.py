import onnx
import pytest

import inferloom.plugins
from inferloom import registry as tables
from inferloom.plugins import classes, staging
from tests.plugins.networks import EXAMPLE


@pytest.fixture
def registry(monkeypatch):
    """The process's registry. A process can take nothing out of it, so this puts back by force what it had before."""
    registry = inferloom.plugins.registry
    registry.import_plugins()
    for table in vars(classes).values():
        if isinstance(table, tables.Table):
            monkeypatch.setattr(table, "_entries", table._entries)
    monkeypatch.setattr(registry._staging, "_sources", registry._staging._sources)
    operators, origins = set(classes.OPERATORS), set(staging.ORIGINS)
    yield registry
    for name in classes.OPERATORS.keys() - operators:
        domain, _, op_type = name.rpartition(".")
        if onnx.defs.has(op_type, domain):
            onnx.defs.deregister_schema(op_type, 1, domain)
    for key in staging.ORIGINS.keys() - origins:
        del staging.ORIGINS[key]
    for forget in tables._forgetters:
        forget()


@pytest.fixture
def example(registry):
    registry.import_plugins(EXAMPLE / "inferloom_example")
    return registry
