"""`inferloom doctor`."""

import os
import platform
from importlib import metadata

from inferloom.cli import flags, terminal

_LIBRARIES = ("inferloom", "llvmlite", "onnx", "numpy", "grpcio", "protobuf")


def doctor(as_json: flags.AsJson = False) -> None:
    """Show what hardware and back ends were found, and why one is missing."""
    from inferloom.runtime import survey_backends

    backends = [
        {"name": report.name, "available": report.available, "detail": report.detail} for report in survey_backends()
    ]
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES}
    cores, memory = len(os.sched_getaffinity(0)), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    if as_json:
        machine = {"platform": platform.platform(), "cores": cores, "memory_bytes": memory}
        terminal.print_json({"machine": machine, "versions": versions, "backends": backends})
        return
    print(f"Machine   {platform.platform()}, {cores} logical cores, {memory / 2**30:.1f} GiB of memory")
    print(f"Software  {', '.join(f'{name} {version}' for name, version in versions.items())}\n")
    rows = ((entry["name"], "available" if entry["available"] else "missing", entry["detail"]) for entry in backends)
    terminal.print_table(("Back end", "State", "Detail"), rows)
