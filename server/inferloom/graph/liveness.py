"""Lets tensors that are never alive together share memory."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

_Tensor = TypeVar("_Tensor", bound=Hashable)


def share_slots(used: Sequence[Sequence[_Tensor]], size: Callable[[_Tensor], int]) -> list[list[_Tensor]]:
    """Sets of tensors, each with its largest first. A tensor lives from the first step that uses it to the last."""
    last_use = {tensor: step for step, tensors in enumerate(used) for tensor in tensors}
    slots: list[list[_Tensor]] = []
    # By the size of the largest member. The slot freed last is at the end, and is the likeliest to be in a cache.
    free: dict[int, list[tuple[int, list[_Tensor]]]] = {}
    slot_of: dict[_Tensor, list[_Tensor]] = {}
    freed = 0
    for step, tensors in enumerate(used):
        for tensor in tensors:
            if tensor in slot_of:
                continue
            needed = size(tensor)
            if free:
                nearest = min((abs(room - needed), -waiting[-1][0], room) for room, waiting in free.items())[2]
                slot = free[nearest].pop()[1]
                if not free[nearest]:
                    del free[nearest]
                slot.insert(0 if needed > nearest else len(slot), tensor)
            else:
                slots.append(slot := [tensor])
            slot_of[tensor] = slot
        for tensor in reversed(dict.fromkeys(tensors)):
            if last_use[tensor] == step:
                freed += 1
                free.setdefault(size(slot_of[tensor][0]), []).append((freed, slot_of[tensor]))
    return slots
