"""Tensors in .npy, .npz and .json files. Nothing is ever unpickled."""

import json
import os
import sys
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from inferloom.errors import InvalidArgumentError, NotFoundError
from inferloom_client.descriptors import TensorDescriptor

_SUFFIXES = (".npy", ".npz", ".json")
_STANDARD_INPUT = "-"

_Entries = list[tuple[str | None, object]]


def read(argument: str) -> _Entries:
    """The (name, value) of each tensor that `FILE` or `NAME=FILE` gives. A file of one bare tensor has no name."""
    name, equals, file = argument.partition("=")
    if not equals or os.path.exists(argument):
        return _read_file(argument)
    entries = _read_file(file)
    if len(entries) != 1:
        raise InvalidArgumentError(f"{file} holds {len(entries)} tensors; give it without {name}=")
    return [(name, entries[0][1])]


def read_all(arguments: list[str] | None) -> list[tuple[str, _Entries]]:
    return [(argument, read(argument)) for argument in arguments or ()]


def name_inputs(model: str, given: list[tuple[str, _Entries]], inputs: list[TensorDescriptor]) -> dict[str, object]:
    """What `read_all` gave, by input name. A bare tensor is the model's only input."""
    feeds: dict[str, object] = {}
    for argument, entries in given:
        for name, value in entries:
            if name is None:
                name = _only_input(model, argument, inputs)
            if name in feeds:
                raise InvalidArgumentError(f"{model}: input {name!r} is given twice")
            feeds[name] = value
    return feeds


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidArgumentError(f"cannot save to {path}: its name must end in .npy, .npz or .json")
    if not path.parent.is_dir():
        raise NotFoundError(f"cannot save to {path}: there is no folder {path.parent}")


def write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(tensors) != 1:
        raise InvalidArgumentError(
            f"a .npy file holds one tensor, and there are {len(tensors)} ({', '.join(tensors)}); "
            "save to .npz, or choose one with --output"
        )
    try:
        if suffix == ".json":
            path.write_text(to_json(tensors) + "\n")
            return
        arrays = {name: _to_npy_type(name, array) for name, array in tensors.items()}
        with path.open("wb") as file:
            if suffix == ".npy":
                np.save(file, next(iter(arrays.values())))
                return
            # np.savez takes names as keyword arguments, so it cannot store a tensor called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array)
    except OSError as error:
        raise InvalidArgumentError(f"cannot save to {path}: {error.strerror}") from None


def to_json(tensors: Mapping[str, np.ndarray]) -> str:
    """Nested lists by name, the form that `read` takes."""
    for name, array in tensors.items():
        if array.dtype.kind == "c":
            raise InvalidArgumentError(f"{name!r} is complex, which JSON cannot hold; save it to a .npz file")
    return json.dumps({name: to_standard_type(array).tolist() for name, array in tensors.items()})


def to_standard_type(array: np.ndarray) -> np.ndarray:
    """bfloat16, int4 and the like, widened without loss to a type that NumPy can print and store."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _only_input(model: str, argument: str, inputs: list[TensorDescriptor]) -> str:
    candidates = [descriptor for descriptor in inputs if not descriptor.optional] or inputs
    if len(candidates) != 1:
        names = ", ".join(descriptor.tensor_name for descriptor in candidates) or "none"
        raise InvalidArgumentError(f"{model}: say which input this is, as NAME={argument}; its inputs are {names}")
    return candidates[0].tensor_name


def _to_npy_type(name: str, array: np.ndarray) -> np.ndarray:
    if not array.dtype.hasobject:
        return to_standard_type(array)
    if any(text.endswith("\0") for text in array.flat):
        raise InvalidArgumentError(
            f"{name!r} has a string that ends in NUL, which NumPy's files drop; save it to .json"
        )
    return array.astype(str)


def _read_file(file: str) -> _Entries:
    try:
        if file == _STANDARD_INPUT:
            return _read_json("standard input", sys.stdin.buffer.read())
        path = Path(os.path.expanduser(file))
        if path.suffix.lower() not in _SUFFIXES:
            raise InvalidArgumentError(f"{file} is not a .npy, .npz or .json file")
        return _read_json(file, path.read_bytes()) if path.suffix.lower() == ".json" else _read_numpy(path)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {file}: {error.strerror or error}") from None


def _read_numpy(path: Path) -> _Entries:
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return [(None, np.lib.format.read_array(file))]
            with np.lib.npyio.NpzFile(file) as archive:
                return list(archive.items())
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgumentError(f"{path} is not a readable {path.suffix} file: {error}") from None


def _read_json(file: str, content: bytes) -> _Entries:
    def refuse_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise InvalidArgumentError(f"{file} has {max(names, key=names.count)!r} twice")
        return dict(pairs)

    try:
        document = json.loads(content, object_pairs_hook=refuse_repeats)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{file} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidArgumentError(f"{file} is empty") from None
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        raise InvalidArgumentError(
            f"{file} is not valid JSON at line {error.lineno} column {error.colno}, "
            f"{f'where it has {found!r}' if found else 'where it ends'}: {error.msg}; "
            "JSON allows no comments, trailing commas, single quotes or surrounding text"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{file} is not valid JSON: {error}") from None
    return list(document.items()) if isinstance(document, dict) else [(None, document)]
