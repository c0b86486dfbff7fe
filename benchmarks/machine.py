"""Names the hardware and software that the figures belong to."""

import os
import platform
import re
import subprocess
from importlib.metadata import version


def cores() -> int:
    """How many logical cores this process may run on."""
    return len(os.sched_getaffinity(0))


def processor() -> str:
    # /proc/cpuinfo has no model name on Arm; lscpu has one everywhere.
    listing = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    cpu = ", ".join(re.findall(r"^\s*Model name:\s*(.+)$", listing, re.MULTILINE))
    return f"{cpu} ({platform.machine()}), {cores()} logical cores"


def describe() -> str:
    packages = ", ".join(f"{package} {version(package)}" for package in ("inferloom", "onnxruntime", "openvino"))
    return f"{processor()}\nPython {platform.python_version()}, {packages}"
