"""`inferloom infer`."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np

from inferloom.cli import flags, tensor_files, terminal
from inferloom_client import Client
from inferloom_client.descriptors import signature

_VALUES_SHOWN_WHOLE = 40
_LARGEST_SHOWN = 5


def infer(
    model: flags.ModelName,
    inputs: flags.InputFiles = None,
    output: Annotated[
        list[str] | None, flags.flag("--output", "A tensor to ask for; by default all. Repeatable.", metavar="NAME")
    ] = None,
    save: Annotated[Path | None, flags.flag("--save", "Write the outputs to this .npz, .npy or .json file.")] = None,
    format: flags.Formats = None,
    shape: flags.Shapes = None,
    timeout: flags.Timeout = 30,
    priority: Annotated[int, flags.flag("--priority", "Higher runs first.", min=-(2**31), max=2**31 - 1)] = 0,
    version: Annotated[int | None, flags.version_flag("The version to run; by default the highest.")] = None,
    as_json: flags.AsJson = False,
    *,
    remote: flags.Remote,
) -> None:
    """Run a model on inputs from files."""
    if save:
        tensor_files.check_writable(save)
    formats, shapes = flags.parse_formats(format), flags.parse_shapes(shape)
    given = tensor_files.read_all(inputs)

    with remote.connect(Client) as client:
        feeds = tensor_files.name_inputs(model, given, client.describe(model, version=version, timeout=timeout).inputs)
        result = client.infer(model, feeds, output or None, version, formats, timeout, shapes=shapes, priority=priority)

    if save:
        tensor_files.write(save, result)
    if as_json:
        print(tensor_files.to_json(result))
        return
    for name, array in result.items():
        print(
            terminal.printable(f"{name}: {signature(result.descriptors[name])}")
            + (f", saved in {save}" if save else "")
        )
        for line in () if save else _summarise(array):
            print(f"  {line}")


def _summarise(array: np.ndarray) -> list[str]:
    """The values, or their corners and range; and for a row of scores, the best ones."""
    array = tensor_files.to_standard_type(array)
    if array.size == 0:
        return []
    text = np.array2string(
        array, max_line_width=116, precision=4, suppress_small=True, threshold=_VALUES_SHOWN_WHOLE, edgeitems=2
    )
    lines = [line for line in text.splitlines() if line]
    if array.dtype.kind not in "fiu":
        return lines
    if array.size > _VALUES_SHOWN_WHOLE:
        with np.errstate(all="ignore"):
            lines.append(f"min {array.min():.6g}, mean {array.mean(dtype=np.float64):.6g}, max {array.max():.6g}")
    if array.dtype.kind == "f" and array.size > 1 and math.prod(array.shape[:-1]) == 1:
        scores = array.ravel()
        best = np.argsort(-scores, kind="stable")[:_LARGEST_SHOWN]
        lines.append("largest: " + ", ".join(f"[{index}] {scores[index]:.4g}" for index in best))
    return lines
