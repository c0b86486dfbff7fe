"""A checked request, and the plan that it asks for."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from inferloom.backends.base import Cancellation, Timing
from inferloom.errors import Error
from inferloom.passes.specialise import Slot
from inferloom.runtime.plan import Plan
from inferloom.runtime.signature import Form


class PlanKey(NamedTuple):
    """What one plan of a network is built for."""

    outputs: tuple[str, ...]
    # Optional inputs and weights that arrive with the request.
    supplied: frozenset[str | Slot]
    precision: str
    # Back ends in order of preference. None is the unoptimised plan, which runs the user's layers one by one.
    placement: tuple[str, ...] | None
    # Names of dimensions that may have more than one size in a request.
    untied: frozenset[str] = frozenset()


class Request:
    """`Engine.run` sets either `results` and `state`, or `error`.

    A request for the main plan holds nothing of its engine, and any engine that `is_like` that one can run it.
    """

    __slots__ = (
        "cancellation",
        "carried",
        "engine",
        "error",
        "feeds",
        "form",
        "key",
        "outputs",
        "plan",
        "results",
        "state",
        "timings",
    )

    def __init__(
        self, feeds: Mapping[str, Any], form: Form, outputs: Sequence[str], carried: Collection[str], key: PlanKey
    ) -> None:
        self.feeds, self.form = feeds, form
        self.outputs, self.carried, self.key = outputs, carried, key
        self.cancellation = Cancellation()
        # The engine whose variant it needs, and that plan once it is built. Held here, no other variant evicts it.
        self.engine: Any = None
        self.plan: Plan | None = None
        self.results: dict[str, np.ndarray] = {}
        # The `carried` outputs, wherever their back end left them.
        self.state: dict[str, Any] = {}
        self.error: Error | None = None
        self.timings: list[Timing] | None = None

    def cancel(self) -> None:
        """From any thread. A running request is dropped before its next step."""
        self.cancellation.cancel()
