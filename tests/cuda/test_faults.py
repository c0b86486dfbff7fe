"""Faults planted in the kernels' source: the PTX device must notice them, and a device must not trust such kernels."""

# ruff: noqa: E501

import pytest

from inferloom.backends.cuda import backend, nvrtc
from inferloom.errors import DeviceError
from tests.cuda.cases import OWN_CASES
from tests.cuda.emulator import EmulatedDevice, EmulatedDriver
from tests.cuda.loading import kernel_names, load_on, only_tile
from tests.cuda.ptx import Gpu, PtxDriver
from tests.runtime.harness import check_against_reference
from tests.runtime.kernel_cases import CASES

PRODUCT, ATTENTION = "product by weights of 130 x 150", "attention, of odd sizes"
DEEP, SPLIT = "a product of many slabs", "a convolution whose depth is split"
WRONG = "Not equal to tolerance"
BARRIER = "publish_to_warpgroups();\n        __syncthreads();"


def check(driver, name, precision="fp16", requests=slice(None)):
    case = next(case for case in CASES + OWN_CASES if case.name == name)
    network = load_on(driver, case.model, precision=precision)
    check_against_reference(network, case.model, case.requests[requests], 1e-2)
    return kernel_names(network)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "architecture", "tile", "old", "new", "symptom"),
    [
        pytest.param(DEEP, 86, 0, BARRIER, "publish_to_warpgroups();", "a race", id="a dropped barrier"),
        pytest.param(SPLIT, 75, -1, "nth(sums, each);\n    __syncthreads();", "nth(sums, each);", "a race between warps", id="a dropped barrier between teams"),
        pytest.param(ATTENTION, 75, 0, "__syncwarp();", "", "a race between the lanes", id="a dropped warp barrier"),
        pytest.param(DEEP, 86, 0, "await_copies<AHEAD - 1>", "await_copies<AHEAD>", "copy that has not been awaited", id="too short a wait"),
        pytest.param(DEEP, 90, 0, "if constexpr (UNIT == WARPGROUP) publish_to_warpgroups();", "", "no fence and barrier have published", id="a dropped fence"),
        pytest.param(DEEP, 90, 0, "await_products<UNFINISHED>", "await_products<5>", "wgmma that has not been awaited", id="a slab that is fetched over"),
        pytest.param(DEEP, 90, 0, "if constexpr (Step::HAS_WEIGHTS) await_previous_kernel();", "", "before the previous kernel", id="too early a start"),
        pytest.param(DEEP, 86, 0, "if (blockIdx.x == 0) await_previous_kernel();", "if (threadIdx.x < 32) __syncthreads();", "barrier that others never reach", id="a divergent barrier"),
        pytest.param(DEEP, 86, 0, "tile = blockIdx.x;", "tile = blockIdx.x / 2;", "a race between blocks", id="two blocks with one tile"),
        pytest.param(DEEP, 75, 0, "column < extents.columns -", "column <= extents.columns -", "outside every buffer", id="an overrun"),
        pytest.param(DEEP, 86, 0, "% CHUNKS)) * CHUNK<T>;", "% CHUNKS)) * CHUNK<T> / 2;", "misaligned", id="a misaligned copy"),
        pytest.param(DEEP, 86, 0, "(chunk ^ line / (8 / CHUNKS) % CHUNKS)", "chunk", "bank conflict", id="no swizzle"),
        pytest.param(DEEP, 75, 0, "{%6, %7}, {%9}", "{%7, %6}, {%9}", WRONG, id="a wrong fragment layout"),
        pytest.param("attention, plain", 86, 0, "x4.trans", "x4", WRONG, id="a fragment that is not transposed"),
        pytest.param(DEEP, 90, 0, "0x4000'0040ull", "0x4000'0000ull", WRONG, id="a wrong stride for wgmma"),
    ],
)  # fmt: skip
def test_the_ptx_device_notices(monkeypatch, name, architecture, tile, old, new, symptom):
    headers = {file: text.replace(old.encode(), new.encode()) for file, text in nvrtc._headers().items()}
    assert headers != nvrtc._headers(), "the source that this fault is planted in has changed"
    monkeypatch.setattr(nvrtc, "_headers", lambda: headers)
    monkeypatch.setattr(backend, "is_trusted", lambda *arguments: True)
    with (
        pytest.raises((DeviceError, AssertionError), match=symptom),
        PtxDriver(Gpu(architecture)).attached() as driver,
        only_tile(tile),
    ):
        check(driver, name, "fp32" if name == ATTENTION else "fp16")


def faulty(old, new, architecture=90):
    def edit(text):
        assert old in text, "the source that this fault is planted in has changed"
        return text.replace(old, new)

    return EmulatedDriver(EmulatedDevice(architecture=architecture, edit=edit))


@pytest.mark.parametrize("name", [PRODUCT, ATTENTION])
def test_wrong_tensor_cores_give_way_to_tiles(caplog, name):
    names = check(faulty("right[2], right[3]", "right[3], right[2]", 80), name, requests=slice(3))
    assert "tiled" in names and "tensor-core" not in names
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "tensor-core" in warning.message and "set aside, since it differs from the plain kernel" in warning.message


def test_wrong_warpgroups_give_way_to_warps(caplog):
    names = check(faulty(".start, step)", ".start, step / 2)"), PRODUCT, requests=slice(3))
    assert "(tensor-core product" in names and "warpgroup" not in names
    assert "the warpgroup tensor-core product in float16 is set aside" in caplog.text


def test_wrong_tiles_give_way_to_plain_loops(caplog):
    driver = faulty("widen(run.at[lane])", "widen(run.at[0])")
    for name in ("convolution, in groups", "batches of products", "attention, with rows masked whole"):
        assert "tiled" not in check(driver, name, "fp32", slice(5))
    assert len(caplog.records) == 2, "each family is tried once"


def test_a_kernel_that_stores_nothing_is_not_trusted(caplog):
    assert "tiled" not in check(
        faulty("if (has_work && team == 0) finish", "if (false) finish"), PRODUCT, "fp32", slice(3)
    )
    assert "set aside" in caplog.text
