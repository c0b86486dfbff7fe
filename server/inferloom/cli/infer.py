"""`inferloom infer`."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from inferloom.cli import flags, tensor_files
from inferloom.errors import InvalidArgumentError
from inferloom_client.descriptors import TensorDescriptor, signature

_VALUES_SHOWN_WHOLE = 40
_LARGEST_SHOWN = 5


def infer(
    model: flags.ModelName,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[INPUT]...",
            help="A .json or .npz file of inputs by name, NAME=FILE for one input, a .npy file if the model has only "
            "one, or - for JSON on standard input.",
        ),
    ] = None,
    output: Annotated[
        list[str] | None, flags.flag("--output", "A tensor to ask for; by default all. Repeatable.", metavar="NAME")
    ] = None,
    save: Annotated[Path | None, flags.flag("--save", "Write the outputs to this .npz, .npy or .json file.")] = None,
    format: flags.Formats = None,
    shape: flags.Shapes = None,
    timeout: Annotated[float, flags.flag("--timeout", "Seconds to wait for the answer.", min=0)] = 30,
    version: Annotated[int | None, flags.version_flag("The version to run; by default the highest.")] = None,
    server: flags.ServerAddress = flags.DEFAULT_SERVER,
    token_file: flags.ClientTokenFile = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run a model on inputs from files."""
    if save:
        tensor_files.check_writable(save)
    formats, shapes = flags.parse_formats(format), flags.parse_shapes(shape)
    given = [(argument, *entry) for argument in inputs or () for entry in tensor_files.read(argument)]

    with flags.connect(server, token_file) as client:
        feeds: dict[str, object] = {}
        for argument, name, value in given:
            if name is None:
                name = _only_input(model, argument, client.describe(model, version=version, timeout=timeout).inputs)
            if name in feeds:
                raise InvalidArgumentError(f"{model}: input {name!r} is given twice")
            feeds[name] = value
        result = client.infer(model, feeds, output or None, version, formats, timeout, shapes=shapes)

    if save:
        tensor_files.write(save, result)
    if as_json:
        print(tensor_files.to_json(result))
        return
    for name, array in result.items():
        print(f"{name}: {signature(result.descriptors[name])}" + (f", saved in {save}" if save else ""))
        for line in () if save else _summarise(array):
            print(f"  {line}")


def _only_input(model: str, argument: str, inputs: list[TensorDescriptor]) -> str:
    candidates = [descriptor for descriptor in inputs if not descriptor.optional] or inputs
    if len(candidates) != 1:
        names = ", ".join(descriptor.tensor_name for descriptor in candidates) or "none"
        raise InvalidArgumentError(f"{model}: say which input this is, as NAME={argument}; its inputs are {names}")
    return candidates[0].tensor_name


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
