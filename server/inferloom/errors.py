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
