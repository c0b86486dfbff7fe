"""The examples and the benchmarks, run as their READMEs say."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import networks
from tests.server_process import serve

pytestmark = pytest.mark.models

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True).splitlines()


@pytest.fixture(scope="module")
def address():
    with serve("minilm=hf://Xenova/all-MiniLM-L6-v2", f"resnet50={networks.path('resnet50')}") as server:
        yield server.address


@pytest.mark.parametrize(
    ("arguments", "best"),
    [
        (["What should I cook tonight?"], "lentils"),
        (["My wifi is broken"], "router"),
        (["a young dog", "Taxes are due in April.", "The puppy chewed my shoe."], "puppy"),
    ],
)
def test_sentence_search_puts_the_closest_meaning_first(address, arguments, best):
    assert best in python("examples/sentence_search.py", *arguments, "--server", address)[0]


def test_classify_photo_sees_the_espresso(address):
    assert "espresso" in python("examples/classify_photo.py", "examples/coffee.jpg", "--server", address)[0]


@pytest.mark.parametrize(("section", "rows"), [("engine", 2), ("batching", 1), ("shapes", 1), ("loading", 1)])
def test_each_benchmark_prints_its_rows(section, rows):
    lines = python("-m", "benchmarks", "--sections", section, "--networks", "minilm", "--threads", "1", "--rounds", "1")
    assert sum("minilm" in line and " ms" in line for line in lines) == rows
