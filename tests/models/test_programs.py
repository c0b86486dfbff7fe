"""The examples and the benchmarks, run as their READMEs say."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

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


def test_the_embedding_model_scores_as_the_text_task_does(address):
    served, pooled = (
        python(f"examples/sentence_{each}.py", "My wifi is broken", "--server", address)
        for each in ("embedding", "search")
    )
    assert served == pooled and "router" in served[0]


def test_raw_pixels_give_the_top_five(address):
    lines = python("examples/pixels_to_top5.py", "examples/coffee.jpg", "--server", address)
    assert len(lines) == 5 and "espresso" in lines[0] and float(lines[0].partition("%")[0]) > 90


def test_the_saliency_picture_lights_part_of_the_photo(address, tmp_path):
    (line,) = python("examples/saliency.py", "examples/coffee.jpg", tmp_path / "out.png", "--server", address)
    photo, lit = np.hsplit(np.asarray(Image.open(tmp_path / "out.png"), float), 2)
    assert "espresso" in line and photo.shape == (224, 224, 3)
    assert 0.01 < (lit == photo).all(axis=2).mean() < 0.2 and lit.mean() < 0.6 * photo.mean()


def test_classify_photo_sees_the_espresso(address):
    assert "espresso" in python("examples/classify_photo.py", "examples/coffee.jpg", "--server", address)[0]


@pytest.mark.parametrize(
    ("section", "rows"), [("engine", 2), ("batching", 1), ("shapes", 1), ("loading", 1), ("gradient", 1)]
)
def test_each_benchmark_prints_its_rows(section, rows):
    lines = python("-m", "benchmarks", "--sections", section, "--networks", "minilm", "--threads", "1", "--rounds", "1")
    assert sum(line.startswith("| minilm") and "s |" in line for line in lines) == rows
