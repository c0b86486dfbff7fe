"""Every behaviour test here runs on a network in this process."""

import pytest

import inferloom
from tests.layers.networks import classifier


@pytest.fixture(params=["local"])
def open_network(request):
    """Takes a ModelProto, and gives its network."""
    return inferloom.load


@pytest.fixture
def refusal():
    """What a bad call raises."""
    return inferloom.Error


@pytest.fixture
def network(open_network):
    return open_network(classifier())
