"""Fetches a model's files from the Hugging Face hub, whose library owns tokens, cache and offline use."""

import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm import tqdm

from inferloom.errors import Error, InvalidArgumentError, NotFoundError, PermissionDeniedError, UnavailableError
from inferloom.serving.sources import MODEL_FILE, HubFile, Progress
from inferloom_client.companions import KEY_FILES, TOKENIZER, folders_of, is_companion
from inferloom_client.external_data import external_locations

_OBVIOUS_FILES = (MODEL_FILE, f"onnx/{MODEL_FILE}")


def fetch(name: str, wanted: HubFile, progress: Progress) -> Path:
    """The model's file in the hub cache, with its external data and its companions. Blocks."""
    bar = _reporting_bar(progress)
    try:
        file = PurePosixPath(wanted.file or _choose_file(name, wanted))
        path = Path(
            huggingface_hub.hf_hub_download(wanted.repository, str(file), revision=wanted.revision, tqdm_class=bar)
        )
        # The snapshot's folder is named after its commit. A branch might move between one file and the next.
        commit = path.parents[len(file.parts) - 1].name
        if not wanted.file and str(file) not in _OBVIOUS_FILES:
            with suppress(OSError):
                _choice_file(wanted.repository, commit).write_text(str(file), "utf-8")
        data = [file.parent / location for location in external_locations(path)]
        for other in (*data, *_companions(wanted.repository, commit, file)):
            huggingface_hub.hf_hub_download(wanted.repository, str(other), revision=commit, tqdm_class=bar)
    except Error:
        raise
    except Exception as error:
        # The library lets its HTTP client's exceptions through, and they share no base class with its own.
        raise _translate(f"{name}: {wanted}", error) from None
    return path


def _companions(repository: str, commit: str, model_file: PurePosixPath) -> list[PurePosixPath]:
    """The tokeniser comes last, so that a download that is cut short never leaves a task with half of its files."""
    try:
        listed = list(map(PurePosixPath, huggingface_hub.list_repo_files(repository, revision=commit)))
    except Exception:
        # The hub cannot say, and those that are in the cache are found there.
        return []
    found = [
        file
        for folder in folders_of(model_file)
        for file in listed
        if file.is_relative_to(folder) and is_companion(str(file.relative_to(folder)))
    ]
    has_key = any(file.name in KEY_FILES for file in found)
    return sorted(found, key=lambda file: (file.name == TOKENIZER, file.name in KEY_FILES)) if has_key else []


def _choose_file(name: str, wanted: HubFile) -> str:
    try:
        listed = huggingface_hub.list_repo_files(wanted.repository, revision=wanted.revision)
    except Exception as error:
        return _choose_cached(name, wanted, error)
    files = sorted(file for file in listed if file.endswith(".onnx"))
    for file in _OBVIOUS_FILES:
        if file in files:
            return file
    if not files:
        raise NotFoundError(
            f"{name}: {wanted} has no ONNX file; export one, and serve its folder: "
            f"pip install 'optimum-onnx[onnxruntime]' && optimum-cli export onnx --model {wanted.repository} FOLDER"
        )
    if len(files) > 1:
        raise InvalidArgumentError(
            f"{name}: {wanted} has several ONNX files; add one to the address: {', '.join(files)}"
        )
    return files[0]


def _choose_cached(name: str, wanted: HubFile, failure: Exception) -> str:
    """The cache may hold any few of the repository's files, so one that is alone there need not be the one meant."""
    try:
        snapshot = Path(
            huggingface_hub.snapshot_download(
                wanted.repository, revision=wanted.revision, local_files_only=True, allow_patterns=[]
            )
        )
    except hub_errors.LocalEntryNotFoundError:
        raise failure from None
    if not (cached := sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.onnx"))):
        raise failure
    meant: Sequence[str] = _OBVIOUS_FILES
    with suppress(OSError):
        meant = [_choice_file(wanted.repository, snapshot.name).read_text("utf-8"), *meant]
    for file in meant:
        if file in cached:
            return file
    raise UnavailableError(
        f"{name}: the hub cannot say which file {wanted} means ({failure}); "
        f"add one that is in the cache to the address: {', '.join(cached)}"
    )


def _choice_file(repository: str, commit: str) -> Path:
    """Holds the name of the file that the repository's bare address meant when the hub could last say."""
    return huggingface_hub.cached_assets_path("inferloom", repository, commit) / "choice.txt"


def _translate(subject: str, error: Exception) -> Error:
    if isinstance(error, hub_errors.GatedRepoError):
        return PermissionDeniedError(f"{subject} is gated; accept its terms on the hub and set HF_TOKEN on the server")
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return NotFoundError(f"{subject}: no such repository; for a private one, set HF_TOKEN on the server")
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return NotFoundError(f"{subject}: the repository has no such revision")
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return NotFoundError(f"{subject}: the repository has no file {error.response.url.path.rpartition('/')[2]}")
    if isinstance(error, ValueError):
        return InvalidArgumentError(f"{subject}: {error}")
    return UnavailableError(f"{subject} cannot be downloaded: {error}")


def _reporting_bar(progress: Progress) -> type[Any]:
    """The library reports progress only by driving a tqdm class."""

    class Bar(tqdm):
        def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
            """Early releases of the library pass `name`, which only their own subclass takes."""
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False, "delay": float("inf")})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress("downloading", int(self.n), int(self.total or 0))

        # With these two, a Xet download makes no second bar for the bytes that it has yet to unpack.
        def update_transfer(self, n: int) -> None:
            pass

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            pass

    return Bar
