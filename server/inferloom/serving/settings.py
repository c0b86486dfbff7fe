"""One model's settings: the server's own, changed by Triton's config.pbtxt and then by a TOML file, if it has them."""

import difflib
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from inferloom.errors import Error, InvalidArgumentError
from inferloom.runtime import Options
from inferloom.runtime.profiles import read_profiles
from inferloom.serving import checkpoints
from inferloom.serving.batching import BatchLimits
from inferloom.serving.sequences import SequenceLimits
from inferloom.serving.sources import config_files, home_of, settings_files
from inferloom.serving.text.settings import POOLINGS, TASKS, TextSettings
from inferloom.serving.triton_folder import TritonConfig, read_config


@dataclass(frozen=True)
class ModelSettings:
    options: Options
    batching: BatchLimits
    sequences: SequenceLimits = field(default_factory=SequenceLimits)
    text: TextSettings = field(default_factory=TextSettings)
    # Loaded at the start and never evicted.
    pinned: bool = False
    warm_up: bool = True
    warm_up_shapes: Mapping[str, list[int]] = field(default_factory=dict)
    # For each input that a sequence carries, the output that it comes from.
    state: Mapping[str, str] = field(default_factory=dict)
    triton: TritonConfig | None = None


def _is_list(value: Any, kind: type) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def _is_shapes(value: Any) -> bool:
    return type(value) is dict and all(_is_list(shape, int) and min(shape, default=0) >= 0 for shape in value.values())


def _is_placements(value: Any) -> bool:
    return type(value) is dict and all(type(backend) is str for backend in value.values())


def _one_of(*words: str) -> tuple[str, Callable[[Any], bool]]:
    return "one of " + ", ".join(f'"{word}"' for word in words), lambda value: value in words


_PLACEMENTS = ('back ends by pattern, each pattern in quotes, such as { "encoder.*" = "cpu" }', _is_placements)
_COUNT = ("a whole number from 1 up", lambda value: type(value) is int and value > 0)
_AMOUNT = ("a number from 0 up", lambda value: type(value) in (int, float) and value >= 0)
_SWITCH = ("true or false", lambda value: type(value) is bool)
_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "backends": ('a list such as ["cpu", "reference"]', lambda value: _is_list(value, str)),
    "precision": ('text such as "fp32"', lambda value: type(value) is str),
    "threads": _COUNT,
    "devices": ("a list of GPUs' numbers, such as [0, 1]", lambda value: _is_list(value, int)),
    "max_batch": _COUNT,
    "max_batch_ms": _AMOUNT,
    "max_queue": _COUNT,
    "max_sequences": _COUNT,
    "sequence_timeout": _AMOUNT,
    "state": (
        'outputs by input, such as { h = "h_next" }',
        lambda value: type(value) is dict and _is_list([*value.values()], str),
    ),
    "task": _one_of(*TASKS, "none"),
    "pooling": _one_of(*POOLINGS),
    "normalize": _SWITCH,
    "max_length": _COUNT,
    "max_texts": _COUNT,
    "max_text_bytes": _COUNT,
    "max_generations": _COUNT,
    "token_budget": _COUNT,
    "max_cache_tokens": ("a whole number from 0 up", lambda value: type(value) is int and value >= 0),
    "pinned": _SWITCH,
    "warm_up": _SWITCH,
    "warm_up_shapes": ("shapes by input, such as { x = [1, 3, 224, 224] }", _is_shapes),
    "hints": _PLACEMENTS,
    "pins": _PLACEMENTS,
    "disabled_rules": ('a list such as ["recognise_attention"]', lambda value: _is_list(value, str)),
    "profiles": ("a table such as [profiles.short] for each profile", lambda value: type(value) is dict),
    "weights": (checkpoints.EXPECTED, checkpoints.fits),
}


def read_settings(
    name: str,
    model_file: Path,
    defaults: ModelSettings,
    given: Mapping[str, Any] | None = None,
    config: str | None = None,
) -> ModelSettings:
    """`given` has the keys of a settings file, and the last word. `config` is JSON in place of config.pbtxt."""
    settings = defaults
    found = next((file for file in config_files(model_file) if file.is_file()), None)
    if found or config is not None:
        try:
            settings = _apply_triton(read_config(found.parent if found else home_of(model_file), config), settings)
        except Error as error:
            raise type(error)(f"{name}: {found if config is None else 'the config parameter'}: {error}") from None
    for file in settings_files(model_file):
        try:
            settings = _apply(tomllib.loads(file.read_text("utf-8-sig")), settings, file.parent)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise InvalidArgumentError(f"{name}: cannot read {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidArgumentError(f"{name}: {file} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise InvalidArgumentError(
                f"{name}: {file} is not valid TOML: {error}; each line is `key = value`, with plain spaces and quotes"
            ) from None
        except Error as error:
            raise type(error)(f"{name}: {file}: {error}") from None
    try:
        return _apply(dict(given or {}), settings, model_file.parent)
    except Error as error:
        raise type(error)(f"{name}: {error}") from None


def _apply_triton(triton: TritonConfig, settings: ModelSettings) -> ModelSettings:
    config = triton.message
    table = {
        "max_batch": config.max_batch_size,
        "max_queue": config.dynamic_batching.default_queue_policy.max_queue_size,
        "sequence_timeout": config.sequence_batching.max_sequence_idle_microseconds / 1e6,
    }
    return _apply({key: value for key, value in table.items() if value}, replace(settings, triton=triton), Path())


def _apply(table: dict[str, Any], settings: ModelSettings, folder: Path) -> ModelSettings:
    for key, value in table.items():
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"the settings are {', '.join(_KEYS)}"
            raise InvalidArgumentError(f"there is no setting {key!r}; {hint}")
        expected, fits = _KEYS[key]
        if not fits(value):
            raise InvalidArgumentError(f"{key} is {value!r}; expected {expected}")
    table |= {key: tuple(table[key]) for key in ("backends", "devices", "disabled_rules") if key in table}
    if "profiles" in table:
        table["profiles"] = read_profiles(table["profiles"])
    if "weights" in table:
        table["weights"] = checkpoints.from_setting(table["weights"], folder)

    def changed(group: Any) -> Any:
        return replace(group, **{each.name: table[each.name] for each in fields(group) if each.name in table})

    groups = {name: changed(getattr(settings, name)) for name in ("options", "batching", "sequences", "text")}
    return replace(changed(settings), **groups)
