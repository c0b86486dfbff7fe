"""Runs brief requests with no binding, queue or thread. See `Shortcut`."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from inferloom.backends.base import Shortcut
from inferloom.errors import Error
from inferloom.runtime.plans import Plans
from inferloom.runtime.signature import Signature

_MOST_SHORTCUTS = 256


class Shortcuts:
    """Those of one network, by the forms of their requests. It builds no plan, and leaves errors to an ordinary run."""

    def __init__(self, plans: Plans, signature: Signature) -> None:
        self._plans, self._signature = plans, signature
        self._by_form: dict[Hashable, Shortcut | None] = {}

    def find(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None) -> Shortcut | None:
        """For requests like this one, if their shapes show that they take next to no time."""
        plans = self._plans
        try:
            return self._by_form[form := (plans.form_of(feeds), *(outputs or ()))]
        except KeyError:
            pass
        try:
            if self._signature.check_inputs(feeds).untied:
                return None
        except Error:
            return None
        is_plain = set(outputs or ()) <= set(plans.key.outputs) and self._signature.optional.isdisjoint(feeds)
        if (plan := plans.find(plans.key, feeds)) is None:
            return None
        if len(self._by_form) >= _MOST_SHORTCUTS:
            self._by_form.clear()
        shortcut = self._by_form[form] = plan.shortcut(feeds) if is_plain else None
        return shortcut

    def run(
        self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray] | None:
        """The results. None if there is no shortcut, or if it is in use or fails."""
        if (shortcut := self.find(feeds, outputs)) is None or not shortcut.turn.acquire(blocking=False):
            return None
        try:
            for name, place in shortcut.inputs.items():
                place[...] = feeds[name]
            if not shortcut.run():
                return None
            return {name: shortcut.outputs[name].copy() for name in outputs or self._plans.key.outputs}
        finally:
            shortcut.turn.release()
