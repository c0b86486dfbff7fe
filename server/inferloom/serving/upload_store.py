"""Where uploads are written, so that a server killed at any moment leaves only whole models to be served.

    FOLDER/.inferloom-upload-XXXX/      one server's uploads in progress; swept at a start once that server is gone
    FOLDER/upload-HASH/name.txt         the model's name
    FOLDER/upload-HASH/3/model.onnx     moved here in one rename, after it has loaded and reached the disk
    FOLDER/upload-HASH/.3.replaced/     the version being replaced; put back at a start if the rename never came

With no folder to keep them in, the same happens inside a temporary one.
"""

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from inferloom.errors import InvalidArgumentError
from inferloom.serving.sources import MODEL_FILE, NAME_FILE, upload_folder_name
from inferloom_client import leftovers

_log = logging.getLogger(__name__)

_WORKSPACE = ".inferloom-upload-"
_REPLACED = ".replaced"


class UploadStore:
    """Its methods block, and raise OSError."""

    def __init__(self, keep_in: Path | None) -> None:
        self.is_lasting = keep_in is not None
        self._parent = keep_in or Path(tempfile.gettempdir())
        self._workspace: Path | None = None

    def recover(self) -> None:
        """Clear up after servers that were killed."""
        for workspace in leftovers.abandoned(self._parent, f"{_WORKSPACE}*"):
            shutil.rmtree(workspace, ignore_errors=True)
        if not self.is_lasting:
            return
        try:
            self._claim_workspace()
            for old in self._parent.glob(f"upload-*/.[0-9]*{_REPLACED}"):
                if (place := old.with_name(old.name[1:].removesuffix(_REPLACED))).exists():
                    shutil.rmtree(old)
                else:
                    old.rename(place)
        except OSError as error:
            raise InvalidArgumentError(f"cannot keep uploads in {self._parent}: {error.strerror}") from None

    def stage(self) -> Path:
        """A new folder for one upload's files. `discard` it afterwards, whatever became of them."""
        staged = Path(tempfile.mkdtemp(dir=self._claim_workspace()), "new")
        staged.mkdir()
        return staged

    def prepare(self, name: str, staged: Path) -> None:
        """The slow half of keeping an upload."""
        staged.with_name(NAME_FILE).write_text(name, "utf-8")
        if self.is_lasting:
            for path in staged.parent.rglob("*"):
                _flush(path)

    def commit(self, name: str, version: int, staged: Path) -> Path:
        """The quick half: renames alone. Gives the ONNX file's new path."""
        home = self._home(name)
        place, old = home / str(version), home / f".{version}{_REPLACED}"
        home.mkdir(exist_ok=True)
        staged.with_name(NAME_FILE).replace(home / NAME_FILE)
        if not place.exists():
            staged.rename(place)
            return place / MODEL_FILE
        place.rename(old)
        try:
            staged.rename(place)
        except OSError:
            old.rename(place)
            raise
        old.rename(staged.with_name("old"))
        return place / MODEL_FILE

    def discard(self, name: str, staged: Path) -> None:
        """Delete what an upload left or replaced, and make its commit last."""
        if self.is_lasting:
            for folder in (self._home(name), self._parent):
                with suppress(FileNotFoundError):
                    _flush(folder)
        shutil.rmtree(staged.parent, ignore_errors=True)

    def withdraw(self, name: str, version: int) -> Path | None:
        """The quick half of deleting an upload, if there is one. Gives a folder to `discard`."""
        if not (self.is_lasting or self._workspace) or not (place := self._home(name) / str(version)).exists():
            return None
        staged = self.stage()
        place.rename(staged.with_name("old"))
        _remove_if_vacant(place.parent, name)
        _log.info("Deleted the uploaded files of %s version %d", name, version)
        return staged

    def close(self) -> None:
        if self._workspace:
            shutil.rmtree(self._workspace, ignore_errors=True)
            os.close(self._claim)

    def _home(self, name: str) -> Path:
        return (self._parent if self.is_lasting else self._claim_workspace()) / upload_folder_name(name)

    def _claim_workspace(self) -> Path:
        """Made on first use, and again if something has cleaned the temporary folder."""
        if self._workspace is None or not self._workspace.exists():
            self.close()
            workspace = Path(tempfile.mkdtemp(prefix=_WORKSPACE, dir=self._parent))
            self._claim = os.open(workspace, os.O_RDONLY)
            self._workspace = workspace
            leftovers.claim(self._claim)
        return self._workspace


def _remove_if_vacant(home: Path, name: str) -> None:
    if os.listdir(home) == [NAME_FILE]:
        (home / NAME_FILE).unlink()
        try:
            home.rmdir()
        except OSError:
            # Another server that shares the folder has just kept a version there.
            (home / NAME_FILE).write_text(name, "utf-8")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
