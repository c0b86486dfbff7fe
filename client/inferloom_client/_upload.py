"""Reads a model's files into the messages of an Upload call."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import grpc

from inferloom_client._errors import InferloomError, invalid_argument
from inferloom_client.companions import find_companions, folders_of
from inferloom_client.external_data import external_locations
from inferloom_client.v1 import inference_pb2

_CHUNK_BYTES = 256 << 10


class Upload:
    """Checks the files when made, and reads them when iterated.

    gRPC iterates on a thread of its own and hides exceptions. So a failed read ends the stream early, which the
    server refuses, and leaves its cause in `failure`.
    """

    def __init__(self, model: str, version: int | None, model_file: Path, settings: inference_pb2.LoadSettings) -> None:
        self.failure: InferloomError | None = None
        self._model = model
        if model_file.is_dir():
            raise invalid_argument(f"{model}: {model_file} is a folder; upload the ONNX file inside it")
        try:
            data = {str(each): _data_file(model_file, str(each)) for each in external_locations(model_file)}
            others = _companions(model_file.absolute()) | data
            self._files = [model_file, *others.values()]
            sizes = [file.stat().st_size for file in self._files]
        except OSError as error:
            raise self._unreadable(error) from None
        except ValueError as error:
            raise invalid_argument(f"{model}: {error}") from None
        self._header = inference_pb2.UploadHeader(
            model=model, version=version, size_in_bytes=sizes[0], settings=settings
        )
        for location, size in zip(others, sizes[1:], strict=True):
            self._header.external_files.add(location=location, size_in_bytes=size)

    def __iter__(self) -> Iterator[bytes]:
        yield inference_pb2.UploadRequest(header=self._header).SerializeToString()
        try:
            for path in self._files:
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        yield inference_pb2.UploadRequest(chunk=chunk).SerializeToString()
        except OSError as error:
            self.failure = self._unreadable(error)

    def _unreadable(self, error: OSError) -> InferloomError:
        code = grpc.StatusCode.NOT_FOUND if isinstance(error, FileNotFoundError) else grpc.StatusCode.INVALID_ARGUMENT
        return InferloomError(code, f"{self._model}: cannot read {error.filename or self._files[0]}: {error.strerror}")


def _data_file(model_file: Path, location: str) -> Path:
    if not _belongs(file := model_file.parent / location, model_file, model_file.parent):
        raise ValueError(f"external data {location!r} is a link that leads out of the model's folder")
    return file


def _companions(model_file: Path) -> dict[str, Path]:
    """All or none, since some of them might give other answers than all."""
    found = find_companions(model_file)
    for file in found.values():
        if not _belongs(file, model_file, folders_of(model_file)[-1]):
            warnings.warn(f"{file} is a link out of the model's folder, so the model will take no text", stacklevel=2)
            return {}
    return found


def _belongs(file: Path, model_file: Path, folder: Path) -> bool:
    """A model from a stranger must not make us send some other file of the user's, so links are followed first."""
    inside = Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder))
    return inside or _linked_to_same_folder(model_file, file)


def _linked_to_same_folder(*links: Path) -> bool:
    """A hub cache links every file of a snapshot to one folder of blobs."""
    if not all(link.is_symlink() for link in links):
        return False
    return len({os.path.realpath((link.parent / link.readlink()).parent) for link in links}) == 1
