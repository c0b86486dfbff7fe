"""Faults planted in the kernels' source: the emulator must notice them, and a device must not trust such kernels."""

# ruff: noqa: E501

import pytest

from inferloom.backends.cuda import backend
from inferloom.errors import DeviceError
from tests.cuda.cases import OWN_CASES
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import kernel_names, load_on
from tests.runtime.harness import check_against_reference
from tests.runtime.kernel_cases import CASES

PRODUCT, ATTENTION = "product by weights of 130 x 150", "attention, of odd sizes"
WRONG = (AssertionError, "Not equal to tolerance")
DROPPED_BARRIER = ("publish_to_warpgroups();\n      __syncthreads();", "publish_to_warpgroups();")


def faulty(old, new, architecture=90):
    def edit(text):
        assert old in text, "the source that this fault is planted in has changed"
        return text.replace(old, new)

    return EmulatedDriver(EmulatedDevice(architecture=architecture, edit=edit))


def check(driver, name, precision="fp16", requests=slice(None)):
    case = next(case for case in CASES + OWN_CASES if case.name == name)
    network = load_on(driver, case.model, precision=precision)
    check_against_reference(network, case.model, case.requests[requests], 1e-2)
    return kernel_names(network)


@pytest.mark.parametrize(
    ("name", "change", "symptom"),
    [
        pytest.param(PRODUCT, DROPPED_BARRIER, WRONG, id="a dropped barrier"),
        pytest.param("attention, plain", ("await_copies<0>();\n      __syncthreads();", "await_copies<0>();"), WRONG, id="a dropped barrier in attention"),
        pytest.param(PRODUCT, ("await_copies<AHEAD - 1>", "await_copies<AHEAD>"), WRONG, id="too short a wait"),
        pytest.param(PRODUCT, ("if constexpr (UNIT == WARPGROUP) publish_to_warpgroups();", ""), WRONG, id="a dropped fence"),
        pytest.param("a product of many slabs", ("await_products<UNFINISHED>", "await_products<9>"), WRONG, id="a slab that is fetched over"),
        pytest.param(PRODUCT, ("if constexpr (Step::HAS_WEIGHTS) await_previous_kernel();", ""), (DeviceError, "before the previous kernel"), id="too early a start"),
        pytest.param(PRODUCT, ("publish_to_warpgroups();\n      __syncthreads();", "publish_to_warpgroups(); if (has_work) __syncthreads();"), (DeviceError, "barrier that others never reach"), id="a divergent barrier"),
        pytest.param(PRODUCT, ("column < extents.columns -", "column <= extents.columns -"), (DeviceError, "outside every buffer"), id="an overrun in a product"),
        pytest.param("outer sum", ("unit < units", "unit <= units"), (DeviceError, "outside every buffer"), id="an overrun in a loop"),
        pytest.param(PRODUCT, ("% CHUNKS)) * CHUNK<T>;", "% CHUNKS)) * CHUNK<T> / 2;"), (DeviceError, "misaligned"), id="a misaligned copy"),
    ],
)  # fmt: skip
def test_the_emulator_notices(monkeypatch, name, change, symptom):
    monkeypatch.setattr(backend, "is_trusted", lambda *arguments: True)
    with pytest.raises(symptom[0], match=symptom[1]):
        check(faulty(*change), name)


@pytest.mark.parametrize("name", [PRODUCT, ATTENTION])
def test_wrong_tensor_cores_give_way_to_tiles(caplog, name):
    names = check(faulty("right[2], right[3]", "right[3], right[2]", 80), name, requests=slice(3))
    assert "tiled" in names and "tensor-core" not in names
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "tensor-core" in warning.message and "set aside, since it differs from the plain kernel" in warning.message


def test_wrong_warpgroups_give_way_to_warps(caplog):
    names = check(faulty("right.start, step)", "right.start, step / 2)"), PRODUCT, requests=slice(3))
    assert "(tensor-core product" in names and "warpgroup" not in names
    assert "the warpgroup tensor-core product in float16 is set aside" in caplog.text


def test_wrong_tiles_give_way_to_plain_loops(caplog):
    driver = faulty("widen(run.at[lane])", "widen(run.at[0])")
    for name in ("convolution, in groups", "batches of products", "attention, with rows masked whole"):
        assert "tiled" not in check(driver, name, "fp32", slice(5))
    assert len(caplog.records) == 2, "each family is tried once"


def test_a_kernel_that_stores_nothing_is_not_trusted(caplog):
    assert "tiled" not in check(faulty("if (has_work) finish", "if (false) finish"), PRODUCT, "fp32", slice(3))
    assert "set aside" in caplog.text
