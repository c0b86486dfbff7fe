"""Builds and runs the Dockerfile's images with buildah, which needs no daemon and no registry.

The base image is a stand-in, of the same Debian release and with Debian's Python. A container is a chroot, and has the
host's network.
"""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks import programs
from tests.deploy.outside import ROOT, run
from tests.deploy.skipping import or_skip

_BASE, _RELEASE = re.search(r"^FROM (python:\S+-(\w+))", (ROOT / "Dockerfile").read_text(), re.MULTILINE).groups()
_DEBIAN = ("--variant=minbase", "--include=python3-venv,python-is-python3", _RELEASE)


class Storage:
    """Images and containers in a folder of their own."""

    def __init__(self, folder):
        places = (f"--root={folder}/root", f"--runroot={folder}/run", "--storage-driver=vfs")
        self._buildah = ("env", "BUILDAH_ISOLATION=chroot", "buildah", *places)

    def add_base(self):
        """Skips the test unless this machine can run a container in which pip finds packages."""
        if os.geteuid() != 0:
            pytest.skip("buildah and debootstrap need root")
        if missing := [name for name in ("buildah", "debootstrap") if not shutil.which(name)]:
            pytest.skip(f"{' and '.join(missing)} must be installed")
        with or_skip("Debian could not be installed"):
            debian = programs.once("debian", _DEBIAN, _install_debian)
        with or_skip("buildah cannot run a container here"):
            container = self._output("from", "scratch")
            self._output("add", container, debian, "/")
            self._output("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", "--env=LANG=C.UTF-8", container)
            self._output("run", container, "python", "-m", "venv", "/tmp/probe")
        with or_skip("pip in a container reaches no package index"):
            # The host's authorities, in case a proxy stands before the index.
            if authorities := ssl.get_default_verify_paths().cafile:
                self._output("copy", container, Path(authorities).resolve(), "/etc/host.crt")
                self._output(
                    "run", container, "/tmp/probe/bin/pip", "config", "--global", "set", "global.cert", "/etc/host.crt"
                )
            self._output("run", container, "/tmp/probe/bin/pip", "index", "versions", "pip")
        self._output("run", container, "rm", "-r", "/tmp/probe")
        self._output("commit", "--rm", container, _BASE)

    def build(self, target):
        """Gives the image's settings. Only Docker's format keeps a health check."""
        run(*self._buildah, "build", "--pull-never", "--format=docker", f"--target={target}", f"--tag={target}", ROOT)
        return json.loads(self._output("inspect", "--type=image", target))["Docker"]["config"]

    @contextmanager
    def container(self, image):
        """Gives a function that makes a command run in it. Its `mounts` maps mount points to folders."""
        name = self._output("from", "--pull-never", image)

        def command(*words, env=None, mounts=None):
            variables = (f"--env={key}={value}" for key, value in (env or {}).items())
            volumes = (f"--volume={folder}:{point}:ro" for point, folder in (mounts or {}).items())
            return [*self._buildah, "run", "--cap-drop=ALL", *variables, *volumes, name, "--", *words]

        try:
            yield command
        finally:
            self._output("rm", name)

    def _output(self, *words):
        return subprocess.run([*self._buildah, *words], capture_output=True, text=True, check=True).stdout.strip()


def terminate(process):
    """Send SIGTERM to the command that `process` runs in a container, as Docker does. buildah would kill it."""
    if process.poll() is None:
        folder = Path(f"/proc/{process.pid}")
        while "buildah" in (folder / "comm").read_text():
            (child,) = (each for file in folder.glob("task/*/children") for each in file.read_text().split())
            folder = folder.with_name(child)
        os.kill(int(folder.name), signal.SIGTERM)


def _install_debian(folder):
    subprocess.run(["debootstrap", *_DEBIAN, folder], capture_output=True, text=True, check=True)
    for package in folder.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
