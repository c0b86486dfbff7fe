"""Every error that inferloom raises on purpose. Each carries the name of the status that a server answers with."""

from typing import ClassVar


class Error(Exception):
    """Base of every error raised on purpose."""

    status: ClassVar[str] = "INTERNAL"


class InvalidArgumentError(Error):
    """A request or an option is wrong, and would be wrong again if repeated."""

    status = "INVALID_ARGUMENT"


class InvalidModelError(InvalidArgumentError):
    """A file is not a well-formed ONNX model."""


class UnsupportedError(Error):
    """A well-formed model needs something that none of the chosen back ends has."""

    status = "UNIMPLEMENTED"


class NotFoundError(Error):
    """No model, version or file has that name."""

    status = "NOT_FOUND"


class ResourceExhaustedError(Error):
    """The work needs more memory or room than there is."""

    status = "RESOURCE_EXHAUSTED"


class CancelledError(Error):
    """The caller withdrew the request before it finished."""

    status = "CANCELLED"


class DeadlineExceededError(Error):
    """The request's time ran out before it finished."""

    status = "DEADLINE_EXCEEDED"


class FailedPreconditionError(Error):
    """The request relies on something of the caller's that is not there."""

    status = "FAILED_PRECONDITION"


class DeviceError(Error):
    """The hardware has failed in a way that only a new process can mend. A server that sees this fails its health."""


class UnauthenticatedError(Error):
    """The call needs a token, and has none or a wrong one."""

    status = "UNAUTHENTICATED"


class PermissionDeniedError(Error):
    """The operator has not allowed this caller to do that."""

    status = "PERMISSION_DENIED"


class UnavailableError(Error):
    """Something outside the request is in the way, and the same call may succeed later."""

    status = "UNAVAILABLE"


def status_of(error: BaseException) -> str:
    """The status for any exception, raised on purpose or not."""
    if isinstance(error, Error):
        return error.status
    return ResourceExhaustedError.status if isinstance(error, MemoryError) else Error.status


def is_caused_by(error: BaseException | None, *kinds: type[BaseException]) -> bool:
    """Whether it is of one of those kinds, or was raised in place of one."""
    return error is not None and (isinstance(error, kinds) or is_caused_by(error.__context__, *kinds))
