"""Answers that hang on an exact choice: ties in Resize and TopK, and regions and boxes that are no ordinary numbers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import inferloom
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import load_on
from tests.runtime.harness import assert_close, assert_compiled, build, on_cpu, reference

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
PLACES = {
    "half_pixel": lambda at, old, new, scale: (at + HALF) / scale - HALF,
    "pytorch_half_pixel": lambda at, old, new, scale: (at + HALF) / scale - HALF if new > 1 else 0,
    "half_pixel_symmetric": lambda at, old, new, scale: (at + HALF) / scale - HALF + (old - new / scale) / 2,
    "asymmetric": lambda at, old, new, scale: at / scale,
    "align_corners": lambda at, old, new, scale: Fraction(at * (old - 1), max(new - 1, 1)),
}


def compiled(load):
    def checked(model):
        assert_compiled(network := load(model))
        return network

    return checked


every_back_end = pytest.mark.parametrize(
    "load",
    [
        pytest.param(reference, id="reference"),
        pytest.param(compiled(on_cpu(None)), id="cpu"),
        pytest.param(
            compiled(lambda model: load_on(EmulatedDriver(EmulatedDevice()), model)), id="cuda", marks=pytest.mark.slow
        ),
    ],
)


def resizes(modes, operands):
    return "; ".join(
        f'y{number} = Resize<coordinate_transformation_mode="{place}", nearest_mode="{rounding}">({operands})'
        for number, (place, rounding) in enumerate(modes)
    )


def assert_nearest(results, modes, old, scale):
    for (place, rounding), found in zip(modes, results.values(), strict=True):
        exact = (ROUNDINGS[rounding](PLACES[place](at, old, len(found), scale)) for at in range(len(found)))
        assert found.tolist() == [min(max(each, 0), old - 1) for each in exact], (place, rounding, old, scale)


@every_back_end
def test_a_resize_to_a_size_decides_ties_exactly(load):
    modes = list(itertools.product(PLACES, ROUNDINGS))
    network = load(build("s = Shape(like); " + resizes(modes, "x, , , s"), {"x": "float[a]", "like": "float[b]"}))
    for old, new in [(20, 6), (14, 2), (14, 38), (7, 39), (9, 21), (26, 28), (28, 8), (13, 1), (5, 5), (1, 3)]:
        results = network.run({"x": np.arange(old, dtype=np.float32), "like": np.zeros(new, np.float32)})
        assert_nearest(results, modes, old, Fraction(new, old))


@every_back_end
@pytest.mark.parametrize("scale", [Fraction(3, 10), Fraction(21, 10)], ids=str)
def test_a_resize_by_a_scale_decides_halves_as_for_the_fraction(load, scale):
    modes = list(itertools.product(("half_pixel", "half_pixel_symmetric"), list(ROUNDINGS)[:2]))
    network = load(build(resizes(modes, "x, , s"), {"x": "float[a]"}, {"s": np.float32([scale])}))
    for old in (20, 60, 67):
        assert_nearest(network.run({"x": np.arange(old, dtype=np.float32)}), modes, old, scale)


@every_back_end
@pytest.mark.parametrize(("type_", "count"), [("float", 2100), ("float16", 20), ("int64", 20), ("uint8", 20)])
def test_top_k_keeps_equal_elements_in_their_order(load, type_, count):
    body = "y, i = TopK<axis=0>(x, k); z, j = TopK<axis=0, largest=0>(x, k)"
    network = load(build(body, {"x": f"{type_}[n,2]"}, {"k": [count]}))
    dtype = np.dtype({"float": "float32"}.get(type_, type_))
    pool = (
        [0.0, -0.0, np.inf, -np.inf, 1, -1] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    )
    x = np.random.default_rng(0).choice(np.array(pool, dtype), (count + 700, 2))
    x[:, 1] = np.sort(x[:, 1])
    results = network.run({"x": x})
    for name, sign in (("i", -1), ("j", 1)):
        columns = [sorted(range(len(x)), key=lambda at: sign * column[at])[:count] for column in x.T.tolist()]
        assert results[name].T.tolist() == columns


def test_top_k_stays_inside_its_room_however_that_fills():
    model = build("y, i = TopK(x, k)", {"x": "float[n]", "k": "int64[1]"})
    network = on_cpu(None)(model)
    for count in range(1, 19):
        feeds = {"x": np.arange(150, dtype=np.float32), "k": np.array([count])}
        for _ in range(2):  # The forbidden page is before the buffers in one run, and after them in the next.
            assert network.run(feeds)["i"].tolist() == list(range(149, 149 - count, -1))


@every_back_end
def test_a_box_or_a_score_that_is_not_a_number_suppresses_nothing(load):
    inputs = {"boxes": "float[1,n,4]", "scores": "float[1,1,n]"}
    network = load(build("y = NonMaxSuppression(boxes, scores, most, overlap)", inputs, {"most": [9], "overlap": 0.5}))
    boxes = np.float32([[0, 0, 2, np.nan], [2, 2, 0, 0], [0, 0, 2, 2], [1, 1, 1, 1], [1, 1, 1, 1], [5, 5, 6, 6]])
    scores = np.float32([9, 8, 7, 6, 5, np.nan])
    assert network.run({"boxes": boxes[None], "scores": scores[None, None]})["y"][:, 2].tolist() == [0, 1, 3, 4, 5]


@every_back_end
def test_a_region_far_larger_than_its_image(load):
    inputs = {"x": "float[1,1,4,4]", "corners": "float[1,4]", "images": "int64[1]"}
    network = load(build("y = RoiAlign(x, corners, images)", inputs))
    feeds = {"x": np.ones((1, 1, 4, 4), np.float32), "images": np.zeros(1, np.int64)}
    # The samples are one apart, at whole places, and the six from -1 to 4 count.
    found = network.run(feeds | {"corners": np.float32([[-(2**15), -(2**15), 2**15, 2**15]])})
    assert_close(found, {"y": np.full((1, 1, 1, 1), 36 / 2**32, np.float32)})
    with pytest.raises(inferloom.Error, match="a region is too large"):
        network.run(feeds | {"corners": np.float32([[0, 0, 1e9, 1e9]])})
