"""Shape profiles: named ranges of input shapes. A model that has some takes only requests that one of them covers."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from inferloom.errors import InvalidArgumentError


class Range(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


Profile: TypeAlias = Mapping[str, Range]


def read_profiles(given: Mapping[str, Mapping[str, Any]]) -> dict[str, Profile]:
    """Each input's range is three shapes, in the order min, opt, max or under those names."""
    if not isinstance(given, Mapping) or not all(isinstance(profile, Mapping) for profile in given.values()):
        raise InvalidArgumentError("profiles go by name, and each gives min, opt and max shapes by input")
    return {
        name: {input: _range(name, input, each) for input, each in profile.items()} for name, profile in given.items()
    }


def check_covered(profiles: Mapping[str, Profile], shapes: Mapping[str, tuple[int, ...]]) -> None:
    misses = []
    for name, profile in profiles.items():
        outside = [input for input, each in profile.items() if input in shapes and not _is_inside(shapes[input], each)]
        if not outside:
            return
        low, _, high = profile[outside[0]]
        misses.append(
            f"input {outside[0]!r} is {list(shapes[outside[0]])}, and {name!r} takes {list(low)} to {list(high)}"
        )
    raise InvalidArgumentError(f"no profile covers the request: {'; '.join(misses)}")


def _is_inside(shape: tuple[int, ...], allowed: Range) -> bool:
    is_alike = len(shape) == len(allowed.min) == len(allowed.max)
    return is_alike and all(
        0 <= low <= size <= high for low, size, high in zip(allowed.min, shape, allowed.max, strict=True)
    )


def _range(profile: str, input: str, given: Any) -> Range:
    try:
        result = Range(*map(tuple, Range(**given) if isinstance(given, Mapping) else given))
        if all(type(size) is int for shape in result for size in shape) and _is_inside(result.opt, result):
            return result
    except TypeError:
        pass
    expected = "three shapes of one rank with min <= opt <= max"
    raise InvalidArgumentError(f"profile {profile!r}: input {input!r} has {given!r}; expected {expected}")
