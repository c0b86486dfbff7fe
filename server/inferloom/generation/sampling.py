"""From logits to a token: biases and penalties, temperature, then min-p, top-k and top-p.

A choice depends only on the stream's own logits and its own random numbers, of which each token takes one.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from inferloom.errors import Error, InvalidArgumentError

_GREEDY_BELOW = 1e-5
_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_MOST_BIAS = 100
# Of the likeliest token's weight. Top-p sorts only the tokens above the first of these that leaves enough.
_FLOORS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0)


@dataclass(frozen=True)
class Sampling:
    """Raises InvalidArgumentError for a value out of range."""

    temperature: float = 1
    # 0 keeps all.
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    # As in transformers, for the prompt's tokens too. The other two are OpenAI's, for generated tokens.
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (lowest, highest) in _RANGES.items():
            if not lowest <= (value := getattr(self, name)) <= highest:
                expected = f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
                raise InvalidArgumentError(f"{name} is {value}; expected {expected}")
        for token, bias in self.logit_bias.items():
            if not abs(bias) <= _MOST_BIAS:
                raise InvalidArgumentError(f"logit_bias of {token} is {bias}; expected -{_MOST_BIAS} to {_MOST_BIAS}")


class Sampler:
    """For one stream."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._biased = np.array([*sampling.logit_bias], np.intp)
        self._biases = np.array([*sampling.logit_bias.values()], np.float32)
        self._seen = set(prompt if sampling.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()

    def choose(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """It changes `logits`. `allowed` has a truth value for each token."""
        self._penalise(logits)
        if allowed is not None:
            logits = np.where(allowed, logits, np.float32(-np.inf))
        token = int(logits.argmax())
        if not math.isfinite(best := logits[token]):
            raise Error(f"the network gave a logit of {best}")
        if self._sampling.temperature >= _GREEDY_BELOW:
            token = self._draw(logits, best)
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalise(self, logits: np.ndarray) -> None:
        sampling = self._sampling
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        if (penalty := sampling.repetition_penalty) != 1:
            scores = logits[seen := np.fromiter(self._seen, np.intp)]
            logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            tokens, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
            logits[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts

    def _draw(self, logits: np.ndarray, best: float) -> int:
        sampling = self._sampling
        tokens = _highest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp(((logits if tokens is None else logits[tokens]) - best) / sampling.temperature)
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        if sampling.top_p < 1:
            kept = _nucleus(weights, sampling.top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        totals = weights.cumsum(dtype=np.float64)
        index = totals.searchsorted((1 - self._random.random()) * totals[-1])
        return int(index if tokens is None else tokens[index])


def log_probabilities(logits: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """Those of all tokens, and the `count` likeliest tokens in order."""
    shifted = logits - logits.max()
    shifted -= math.log(np.exp(shifted).sum())
    return shifted, _highest(shifted, min(count, len(logits))).tolist() if count else []


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, the highest first. Of equal ones the earlier comes first, as for argmax."""
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The places of the fewest weights that make up `share` of them all."""
    needed = share * weights.sum(dtype=np.float64)
    for floor in _FLOORS:
        places = np.flatnonzero(weights > floor)
        if weights[places].sum(dtype=np.float64) >= needed:
            break
    places = places[np.argsort(-weights[places], kind="stable")]
    return places[: weights[places].cumsum(dtype=np.float64).searchsorted(needed) + 1]
