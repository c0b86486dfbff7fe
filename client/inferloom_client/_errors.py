"""The one kind of error that the client raises."""

import grpc


class InferloomError(Exception):
    """A call failed. `code` says which way, and the text says why. An inference also has its `request_id`."""

    request_id: str | None = None

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class DisconnectedError(InferloomError):
    """The server went away, rather than refusing the call."""


def invalid_argument(message: str) -> InferloomError:
    return InferloomError(grpc.StatusCode.INVALID_ARGUMENT, message)
