"""`inferloom build`."""

import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from inferloom.cli import flags, terminal
from inferloom.errors import InvalidArgumentError
from inferloom.serving import sources


def build(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="An ONNX file, a folder of models, or a hub or bucket address.")
    ],
    backends: flags.Backends = "auto",
    arch: Annotated[
        str | None, flags.flag("--arch", "Compile for this GPU architecture, such as sm_90, with no GPU present.")
    ] = None,
    precision: flags.Precision = "fp32",
    cache_dir: flags.CacheDir = None,
    plugin: flags.Plugins = None,
    as_json: flags.AsJson = False,
) -> None:
    """Compile models into the cache, so that a server starts without compiling."""
    if not (found := sources.gather(sources.parse([source]))):
        raise InvalidArgumentError(f"{source} holds no models")

    from inferloom.plugins import registry
    from inferloom.runtime import Engine, Options
    from inferloom.serving.batching import BatchLimits
    from inferloom.serving.loading import fetch_files
    from inferloom.serving.settings import ModelSettings

    registry.import_plugins(*plugin or ())
    options = Options(
        backends=flags.parse_backends(backends),
        precision=precision,
        cache_dir=sources.absolute(cache_dir) if cache_dir else None,
        architecture=arch,
    )
    _require_writable(options.cache_folder)
    defaults, steps = ModelSettings(options, BatchLimits(1, 0, 1)), []
    with terminal.show_progress(terminal.console(stderr=True)) as progress_of:
        for model in found:
            files = fetch_files(model, defaults, progress := progress_of(model.name))
            steps += [(model, step) for step in Engine(files.path, files.settings.options, model.name, progress).steps]

    if as_json:
        listed = [{"model": model.name, "version": model.version} | asdict(step) for model, step in steps]
        terminal.print_json({"cache_dir": str(options.cache_folder), "steps": listed})
        return
    for model in found:
        own = [step for each, step in steps if each is model]
        version = "" if model.version is None else f" version {model.version}"
        print(f"Built {model.name}{version}; steps: {terminal.count_steps(Counter(step.backend for step in own))}")
        for backend, reason in dict.fromkeys((step.backend, step.reason) for step in own if step.reason):
            print(f"  on {backend}, since {terminal.printable(reason)}")
    print(f"The cache is in {options.cache_folder}")


def _require_writable(folder: Path) -> None:
    """A server does without a cache that it cannot write, but here filling it is the whole point."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot make the cache folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InvalidArgumentError(f"cannot write to the cache folder {folder}; name another with --cache-dir")
