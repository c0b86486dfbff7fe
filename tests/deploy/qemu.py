"""A Python for aarch64 that runs under qemu, with inferloom's dependencies and pytest at their pinned versions."""

import shlex
import shutil
import sys
import sysconfig
import tomllib

from benchmarks import programs
from tests.deploy.outside import ROOT, run
from tests.deploy.skipping import or_skip

# The host's version, so that the host can compile its bytecode, which would take minutes under qemu.
_VERSION = sysconfig.get_python_version()
_PYTHON = ["--platform=linux-aarch64", f"python={_VERSION}"]
_SYSROOT = ["--platform=linux-aarch64", "--no-deps", "sysroot_linux-aarch64=2.34"]
_TEST_TOOLS = ["onnxruntime", "pytest", "pytest-timeout"]
_PINS = ROOT / "requirements-dev.txt"


def aarch64_python():
    """A script that starts it. It is also its `sys.executable`, since the host cannot start the program itself."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"] + _TEST_TOOLS
    with or_skip("qemu could not be installed"):
        qemu = shutil.which("qemu-aarch64-static")
        qemu = qemu or programs.from_debian("qemu-user-static", "1:7.2*") / "usr/bin/qemu-aarch64-static"
    with or_skip("Python for aarch64 could not be installed"):
        python = programs.from_conda_forge("aarch64-python", _PYTHON)
        sysroot = programs.from_conda_forge("aarch64-sysroot", _SYSROOT) / "aarch64-conda-linux-gnu/sysroot"

    def install(folder):
        library = f"lib/python{_VERSION}"
        with or_skip("pip reaches no package index"):
            programs.run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "tools", "uv==0.13.15")
        # Unlike pip, uv takes the other machine's side in a requirement's conditions.
        machine = ("--python-platform=aarch64-manylinux_2_34", "--only-binary=:all:")
        uv = (folder / "tools/bin/uv", "pip", "install", "--no-cache", "--python", sys.executable)
        run(*uv, *machine, "--target", folder / library / "site-packages", "--constraint", _PINS, *requirements)
        run(sys.executable, "-m", "compileall", "-q", "-j0", "-x", "/tests?/", python / library, folder / library)
        (folder / "pyvenv.cfg").write_text(f"home = {python}/bin\n")

    script = programs.once("aarch64-packages", [*requirements, _PINS.read_text()], install) / "bin/python"
    script.parent.mkdir(exist_ok=True)
    words = (qemu, "-cpu", "neoverse-n1", "-L", sysroot, "-0", script, python / "bin/python")
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    script.chmod(0o755)
    return script
