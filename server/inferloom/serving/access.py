"""Who may do what.

*Use* is open unless a token is set. *Manage* needs the admin token; it is open only on loopback or a Unix socket with
no token of either kind set. Whatever the scope, a client may name only the folders, the buckets, the hub and the shared
memory that the operator allowed.
"""

import hmac
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from inferloom.errors import FailedPreconditionError, PermissionDeniedError, UnauthenticatedError
from inferloom.serving.buckets import BucketPath
from inferloom.serving.model import Model
from inferloom.serving.sources import HubFile, Location

Credentials = bytes
"""The token that a caller presents. Empty if it presents none."""


@dataclass(frozen=True)
class Access:
    """The operator's rules. Each `require_` method returns, or raises an error that says what would be needed."""

    local: bool
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    folders: tuple[Path, ...] = ()
    hub: bool = False
    shared_memory: bool = False
    buckets: tuple[BucketPath, ...] = ()

    @property
    def manage_is_open(self) -> bool:
        return self.local and self.token is None and self.admin_token is None

    def may_manage(self, credentials: Credentials) -> bool:
        return self.manage_is_open or _matches(credentials, self.admin_token)

    def require_use(self, credentials: Credentials) -> None:
        if self.token is None:
            return
        if not (_matches(credentials, self.token) or _matches(credentials, self.admin_token)):
            raise UnauthenticatedError("the token is wrong" if credentials else "this server needs a token")

    def require_manage(self, credentials: Credentials, action: str) -> None:
        """`action` begins the refusal: "loading a model"."""
        if self.may_manage(credentials):
            return
        self.require_use(credentials)
        if self.admin_token is None:
            reason = "has a token set" if self.local else "listens beyond loopback"
            raise PermissionDeniedError(
                f"{action} needs an admin token, since this server {reason}; "
                "start it with --admin-token-file or INFERLOOM_ADMIN_TOKEN"
            )
        if _matches(credentials, self.token):
            raise PermissionDeniedError(f"{action} needs the admin token, not the ordinary one")
        raise UnauthenticatedError(
            f"{action} needs the admin token" + (", and this one is wrong" if credentials else "")
        )

    def require_outputs(self, credentials: Credentials, model: Model, names: Iterable[str]) -> None:
        for name in names:
            if name not in model.outputs:
                action = f"{model.name}: {name!r} is not among the outputs ({', '.join(model.outputs)}), and "
                return self.require_manage(credentials, action + "reading an inner tensor")

    def require_shared_memory(self, credentials: Credentials) -> None:
        """A failed precondition, so that a client sends the request again without it."""
        if not (self.shared_memory and self.may_manage(credentials)):
            raise FailedPreconditionError("shared memory needs --allow-shared-memory and the manage scope")

    def require_location(self, name: str, location: Location) -> None:
        """Refuses alike whether or not the file exists, so that a client learns nothing of the rest of the disk."""
        if isinstance(location, HubFile):
            if not self.hub:
                raise PermissionDeniedError(
                    f"{name}: this server does not download for clients; start it with --allow-hub, or upload the file"
                )
            return
        if isinstance(location, BucketPath):
            if not any(map(location.is_relative_to, self.buckets)):
                raise PermissionDeniedError(
                    f"{name}: {location} is outside the buckets and prefixes that clients may name; "
                    "start the server with --allow-bucket, or upload the file"
                )
            return
        # A file's external data is read from the folder it is named in, even if the file itself is a link.
        places = [location] if os.path.isdir(location) else [location, location.parent]
        if not all(map(self._is_allowed, places)):
            raise PermissionDeniedError(
                f"{name}: {location} is outside the folders that clients may name; "
                "start the server with --allow-folder, or upload the file"
            )

    def _is_allowed(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(os.path.realpath(folder)) for folder in self.folders)


def read_bearer(authorization: str) -> Credentials:
    """From the text of an `authorization` header."""
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _matches(given: bytes, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(given, token.encode())
