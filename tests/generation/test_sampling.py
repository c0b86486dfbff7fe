import numpy as np
import pytest

from inferloom.errors import Error
from inferloom.generation.sampling import Sampler, Sampling

CHANCES = np.array([0.05, 0.4, 0.1, 0.25, 0.2], np.float32)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.2}, [0, 0.4, 0.1, 0.25, 0.2]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    sampler, expected = Sampler(Sampling(seed=0, **options), []), np.divide(weights, np.sum(weights))
    found = np.bincount([sampler.choose(np.log(CHANCES)) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert ((found == 0) == (expected == 0)).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 1.6}, [0, 1, 0, 2]),
    ],
)
def test_penalties(options, expected):
    sampler = Sampler(Sampling(temperature=0, **options), [0])
    assert [sampler.choose(np.array([4, 3, 1.5], np.float32)) for _ in expected] == expected


def test_logits_that_are_not_numbers_fail():
    with pytest.raises(Error, match="a logit of nan"):
        Sampler(Sampling(), []).choose(np.array([1, np.nan], np.float32))
