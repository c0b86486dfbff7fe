"""A shortcut through a plan: one compiled stage, and any steps on text that a tabular network has round it."""

import itertools
import math
import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from inferloom.backends.base import Frame, Shortcut, Stage
from inferloom.graph import sizes
from inferloom.graph.facts import Fact

# Python moves this many strings in about 0.1 ms.
_MOST_STRINGS = 4096
# Of the arrays that one shortcut has for itself, and of the text that stays in them after a run. Many are kept.
_MOST_BYTES, _MOST_CHARACTERS = 2**16, 2**15


def shortcut_through(
    stages: Sequence[Stage], made: Mapping[str, Fact], frame: Frame, fed: Collection[str]
) -> Shortcut | None:
    """`made` has the facts of what the stages compute. Every tensor gets a fixed place in `frame`."""
    tensors, native = frame.tensors, [stage for stage in stages if not stage.is_on_text]
    # Inputs that nothing reads need no place.
    fed = [name for name in fed if any(name in stage.inputs for stage in stages)]
    forms = {name: (tensors[name].shape, tensors[name].dtype) for name in fed}
    for name, known in made.items():
        forms[name] = tuple(sizes.evaluate(size, frame.sizes) for size in known.shape or ()), known.dtype
    shared = {name for stage in native for name in (*stage.inputs, *stage.outputs)}
    own = [
        (math.prod(max(size, 1) for size in shape), dtype)
        for name, (shape, dtype) in forms.items()
        if name not in shared
    ]
    if (
        len(native) > 1
        or sum(count for count, dtype in own if dtype.hasobject) > _MOST_STRINGS
        or sum(count * dtype.itemsize for count, dtype in own) > _MOST_BYTES
    ):
        return None

    core = None
    if native:
        if (core := native[0].shortcut(frame, {name: forms[name] for name in shared & forms.keys()})) is None:
            return None
        tensors |= {**core.inputs, **core.outputs}
    tensors |= {name: np.empty(*form) for name, form in forms.items() if name not in shared}
    steps = [core.run if core and stage in native else stage.in_place(tensors) for stage in stages]
    texts = [tensors[name].ravel() for name in fed if tensors[name].dtype.hasobject]

    def run() -> bool:
        if texts and sum(map(len, itertools.chain(*texts))) > _MOST_CHARACTERS:
            for each in texts:
                each.fill("")
            return False
        return all(step() for step in steps)

    inputs, outputs = ({name: tensors[name] for name in names} for names in (fed, made))
    return Shortcut(
        inputs, outputs, core.run if core and len(steps) == 1 else run, core.turn if core else threading.Lock(), core
    )
