"""Installs outside programs, each set into a folder of its own in the user's cache, once for each list of pins."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.networks import CACHE

_PERF_ANALYZER = "perf-analyzer==2.60.0"
# Its wheel needs glibc 2.38, so it is started through a newer loader than the system may have.
_PERF_ANALYZER_LIBRARIES = ("sysroot_linux-64=2.39", "libstdcxx=15")
# They are built for another PyTorch, and would stop transformers from being imported.
TORCH_EXTRAS = ("torchvision", "torchaudio")


def from_conda_forge(name: str, packages: Sequence[str]) -> Path:
    """The folder that holds the programs' `bin`."""

    def install(folder: Path) -> None:
        if not shutil.which("micromamba"):
            raise SystemExit(f"micromamba is needed to install {', '.join(packages)}; see https://mamba.readthedocs.io")
        channel = ("--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, *channel, *packages)

    return once(name, packages, install)


def from_pypi(name: str, requirements: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
    """A virtual environment, less the `unwanted` packages that its requirements bring along."""

    def install(folder: Path) -> None:
        venv.create(folder, symlinks=True, with_pip=True)
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements)
        if unwanted:
            run(folder / "bin/python", "-m", "pip", "uninstall", "--quiet", "--yes", *unwanted)

    return once(name, [*requirements, sys.version], install)


def from_npm(name: str, packages: Sequence[str]) -> Path:
    """The folder that holds `node_modules`."""
    quiet = ("--silent", "--no-audit", "--no-fund", "--no-update-notifier")
    return once(name, packages, lambda folder: run("npm", "install", *quiet, "--prefix", folder, *packages))


def from_debian(name: str, version: str) -> Path:
    """One package, unpacked and not installed, so that no service starts."""

    def install(folder: Path) -> None:
        folder.mkdir()
        if os.geteuid() == 0:
            run("apt-get", "update", "--quiet=2")
        run("apt-get", "download", "--quiet=2", f"{name}={version}", cwd=folder)
        run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)

    return once(name, [version], install)


def perf_analyzer() -> list[str]:
    """The words that start it."""

    def install(folder: Path) -> None:
        wheel = ("--no-deps", "--platform", "manylinux_2_38_x86_64", _PERF_ANALYZER)
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, *wheel)

    program = once("perf-analyzer", [_PERF_ANALYZER], install) / "perf_analyzer/bin/perf_analyzer"
    root = from_conda_forge("perf-analyzer-libraries", _PERF_ANALYZER_LIBRARIES)
    glibc = root / "x86_64-conda-linux-gnu/sysroot/lib64"
    return [str(glibc / "ld-linux-x86-64.so.2"), "--library-path", f"{glibc}:{root / 'lib'}", str(program)]


def once(name: str, pins: Sequence[str], install: Callable[[Path], None]) -> Path:
    """Environments cannot be moved into place, so a file marks one that is whole."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(list(pins)).encode()).hexdigest()[:8]}"
    if not (done := folder / ".installed").exists():
        print(f"Installing {name} in {folder}. This happens once.", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        install(folder)
        done.touch()
    return folder


def run(*words: object, cwd: Path | None = None) -> None:
    subprocess.run(list(map(str, words)), stdout=sys.__stderr__, check=True, cwd=cwd)
