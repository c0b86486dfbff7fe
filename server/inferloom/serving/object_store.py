"""Lists and reads S3, Google Cloud Storage and Azure, through obstore, which owns credentials and retries. Blocks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from inferloom.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, UnavailableError

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore, RetryConfig

_MOST_OBJECTS = 100_000
_CHUNK_BYTES = 1 << 20
# The library's own limit is 30 s for a whole download, and it tries again for three minutes.
_TIMEOUTS: Any = {"timeout": "12h", "read_timeout": "30s"}
_RETRIES: "RetryConfig" = {"max_retries": 4, "retry_timeout": timedelta(minutes=1)}


class Object(NamedTuple):
    """As a listing saw it. One that has been written since compares unequal."""

    key: str
    size: int
    tag: str | None
    # Seconds since 1970.
    modified: int


class Bucket(NamedTuple):
    scheme: str
    name: str

    def address(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}"

    def list_all(self, folder: str) -> list[Object]:
        found: list[Object] = []
        with _translating_errors(address := self.address(folder)):
            for page in _connect(self).list(folder or None, chunk_size=1000):
                found += map(_object, page)
                if len(found) > _MOST_OBJECTS:
                    raise InvalidArgumentError(f"{address} holds over {_MOST_OBJECTS} objects; name a folder in it")
        return found

    def list_level(self, folder: str) -> tuple[list[Object], list[str]]:
        """The objects that are directly in it, and the keys of its folders."""
        with _translating_errors(self.address(folder)):
            found = _connect(self).list_with_delimiter(folder or None)
        return list(map(_object, found["objects"])), list(found["common_prefixes"])

    def read(self, wanted: Object) -> Iterator[bytes]:
        """Raises unless it has given all the bytes of that very object."""
        size = 0
        with _translating_errors(address := self.address(wanted.key)):
            # The mark that a console leaves for a folder is listed as an empty object, under a key that is not its own.
            if wanted.size:
                reply = _connect(self).get(wanted.key, options={"if_match": wanted.tag} if wanted.tag else None)
                for chunk in reply.stream(_CHUNK_BYTES):
                    size += len(chunk)
                    yield chunk
        if size != wanted.size:
            raise UnavailableError(f"the download of {address} gave {size} bytes, and it has {wanted.size}")


@functools.lru_cache(maxsize=64)
def _connect(bucket: Bucket) -> "ObjectStore":
    """A store keeps its connections and its temporary credentials."""
    from obstore import store  # most servers never need it

    kind = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[bucket.scheme]
    # As client_options, the timeouts would displace those of the environment, such as AWS_ALLOW_HTTP.
    return kind(bucket.name, config=_TIMEOUTS, retry_config=_RETRIES)


def _object(meta: "ObjectMeta") -> Object:
    return Object(meta["path"], meta["size"], meta["e_tag"], int(meta["last_modified"].timestamp()))


@contextmanager
def _translating_errors(address: str) -> Iterator[None]:
    from obstore import exceptions

    try:
        yield
    except (exceptions.PreconditionError, FileNotFoundError):
        raise UnavailableError(f"{address} changed while it was being read; load it again") from None
    except (exceptions.BaseError, ValueError, OSError) as error:
        reason = " ".join(str(error).partition("Debug source")[0].split())
        # The library gives a listing's status only in its text.
        if "403 Forbidden" in reason or "401 Unauthorized" in reason:
            raise PermissionDeniedError(f"the server's credentials may not read {address}: {reason}") from None
        if "404 Not Found" in reason:
            raise NotFoundError(f"there is no bucket for {address}: {reason}") from None
        raise UnavailableError(f"cannot read {address}: {reason}") from None
