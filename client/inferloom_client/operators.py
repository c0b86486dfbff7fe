"""An operator's documentation, the same in process and from a server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    """An input, an attribute or an output. `default` is an attribute's, as text."""

    name: str
    type: str
    description: str
    required: bool
    variadic: bool = False
    default: str = ""


@dataclass(frozen=True)
class OperatorInfo:
    """`name` is the operator's own, whichever alias was asked for. `version` is that of its operator set."""

    name: str
    aliases: tuple[str, ...]
    version: int
    description: str
    inputs: tuple[Parameter, ...]
    attributes: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
