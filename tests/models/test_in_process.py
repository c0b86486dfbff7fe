"""Real networks run wholly on compiled kernels, and neither batching nor threads change a bit of their answers."""

import pytest

import inferloom
from benchmarks import inputs, networks
from benchmarks.accuracy import require_same_bits

pytestmark = pytest.mark.models


def load(name, **options):
    return inferloom.load(networks.path(name), backends=["cpu", "reference"], **options)


@pytest.mark.parametrize("name", networks.CORE)
def test_no_step_is_on_the_reference_back_end(name):
    steps = load(name).steps
    assert steps
    assert [step.layers for step in steps if step.backend != "cpu"] == []


@pytest.mark.parametrize("name", ["minilm", "bert"])
def test_sixteen_sentences_batched_have_the_bits_of_solo_runs(name):
    network = load(name)
    requests = inputs.sentences(16)
    assert len({feeds["input_ids"].shape for feeds in requests}) == 16
    require_same_bits(network.run_batch(requests), [network.run(feeds) for feeds in requests])


@pytest.mark.parametrize("name", ["resnet50", "vit"])
def test_images_batched_have_the_bits_of_solo_runs(name):
    network = load(name)
    requests = [inputs.images(batch, seed=seed) for seed, batch in enumerate([1, 2, 1])]
    require_same_bits(network.run_batch(requests), [network.run(feeds) for feeds in requests])


def test_the_number_of_threads_changes_no_bits():
    one, two = load("minilm", threads=1), load("minilm", threads=2)
    requests = inputs.sentences(16)
    require_same_bits(two.run_batch(requests), [one.run(feeds) for feeds in requests])
