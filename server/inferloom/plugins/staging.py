"""Holds back what plugins add until the whole set has been read, so that a failure has nothing to undo."""

import contextlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx.defs import OpSchema

from inferloom.errors import Error, InvalidArgumentError
from inferloom.plugins import importing
from inferloom.registry import Table
from inferloom_client.registry import PluginInfo

PLUGINS: Table[PluginInfo] = Table("plugin")


class Origin(NamedTuple):
    description: str
    plugin: str


# Of what was added through a registry, by kind and name.
ORIGINS: dict[tuple[str, str], Origin] = {}


@dataclass
class _Batch:
    entries: list[tuple[Table[Any], str, Any, Origin]] = field(default_factory=list)
    schemas: list[OpSchema] = field(default_factory=list)


class Staging:
    """`registry` is what plugins are given."""

    def __init__(self, registry: object) -> None:
        self._registry = registry
        self._lock = threading.RLock()
        self._batch: _Batch | None = None
        self._plugin = ""
        self._has_installed = False
        # The files of the plugins that are loaded, or the modules themselves where there is none.
        self._sources: set[object] = set()

    def add(self, name: str, doc: str, *entries: tuple[Table[Any], Any], schema: OpSchema | None = None) -> None:
        """Put one thing into several tables: at once, or with its set if a plugin is being read."""
        if not isinstance(name, str) or not name:
            raise InvalidArgumentError(f"a {entries[0][0].kind} needs a name, not {name!r}")
        self.import_plugins([])
        with self._batching() as batch:
            for table, _ in entries:
                if name in table or any(table is other and name == taken for other, taken, *_ in batch.entries):
                    raise table.duplicate(name)
            if schema and onnx.defs.has(schema.name, schema.domain):
                raise InvalidArgumentError(f"the operator {name!r} is already registered with the onnx package")
            batch.entries += [(table, name, entry, Origin(doc, self._plugin)) for table, entry in entries]
            batch.schemas += [schema] if schema else []

    def import_plugins(self, plugins: Sequence[importing.Plugin]) -> None:
        with self._lock:
            if self._batch is not None:
                if plugins:
                    raise InvalidArgumentError("a plugin cannot import plugins")
                return
            candidates = [*([] if self._has_installed else importing.installed()), *map(importing.named, plugins)]
            sources, failures = set(self._sources), []
            with self._batching() as batch:
                for candidate in candidates:
                    before = len(batch.entries)
                    try:
                        self._read(candidate, batch, sources)
                    except (Exception, SystemExit) as error:  # It is a plugin's code.
                        del batch.entries[before:]
                        failures.append(f"  {candidate.name}: {_explained(error)}")
                    finally:
                        self._plugin = ""
                if failures:
                    raise InvalidArgumentError("\n".join(["these plugins cannot be loaded:", *failures]))
            self._sources, self._has_installed = sources, True

    def _read(self, candidate: importing.Candidate, batch: _Batch, sources: set[object]) -> None:
        self._plugin, before = candidate.name, len(batch.entries)
        module = candidate.load()
        needed, file = importing.api_version(module), getattr(module, "__file__", None)
        if (source := Path(file).resolve() if file else module) in sources:
            return
        module.register(self._registry)
        provides = tuple(dict.fromkeys(name for _, name, *_ in batch.entries[before:]))
        doc = (module.__doc__ or "").strip()
        self.add(candidate.name, doc, (PLUGINS, PluginInfo(candidate.name, doc, candidate.version, needed, provides)))
        sources.add(source)

    @contextlib.contextmanager
    def _batching(self) -> Iterator[_Batch]:
        with self._lock:
            if self._batch is not None:
                yield self._batch
                return
            self._batch = batch = _Batch()
            try:
                yield batch
            finally:
                self._batch = None
            for schema in batch.schemas:
                onnx.defs.register_schema(schema)
            for table, name, entry, origin in batch.entries:
                ORIGINS[table.kind, name] = origin
                table.add(name, entry)


def _explained(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    frames = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if "importlib" not in each.filename and Path(each.filename).parent != Path(__file__).parent
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
