"""A file that some outside tool writes: how it is made, what it is asked, and how an answer is judged."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import programs
from benchmarks.accuracy import Answer, require_close
from benchmarks.inputs import Tensors
from benchmarks.networks import CACHE
from benchmarks.peers import onnx_runtime

_SCRIPTS = Path(__file__).with_name("scripts")


def close_to_the_peer(file: Path, feeds: Tensors, answer: Answer) -> str:
    return f"{require_close(answer, onnx_runtime(file, 1)(feeds)):.0e}"


@dataclass(frozen=True)
class ToolFile:
    name: str
    # Writes model.onnx, and whatever goes with it, into an empty folder.
    make: Callable[[Path], None]
    # The requests that are checked and timed, by a few words on their size. It is given the file.
    workloads: Callable[[Path], Mapping[str, Tensors]]
    # Raises unless an answer to some inputs is right, and says how nearly.
    judge: Callable[[Path, Tensors, Answer], str] = close_to_the_peer

    def path(self) -> Path:
        """The first call makes the file."""
        folder = CACHE / "tools" / self.name
        if not folder.exists():
            draft = folder.with_name(f"{self.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            self.make(draft)
            draft.replace(folder)
        return folder / "model.onnx"


@dataclass(frozen=True)
class Environment:
    """Tools whose pins would clash with ours or with each other's."""

    name: str
    requirements: Sequence[str]
    unwanted: Sequence[str] = ()

    def python(self) -> Path:
        return programs.from_pypi(self.name, self.requirements, self.unwanted) / "bin/python"

    def command(self, script: str, *arguments: object) -> list[str]:
        """The words that start a file of scripts/."""
        return list(map(str, (self.python(), "-P", _SCRIPTS / script, *arguments)))

    def run(self, script: str, *arguments: object) -> None:
        programs.run(*self.command(script, *arguments))
