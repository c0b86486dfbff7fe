"""One warp through each wrapper in hardware.cuh, against what the PTX manual says it gives.

On a GPU this shows whether the PTX device has read the manual rightly.
"""

import math

import ml_dtypes
import numpy as np
import pytest

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import KernelLaunch, offsets_of
from inferloom.backends.cuda.kernels import Unit, kernel_arguments, kernel_code
from inferloom.backends.cuda.tiles import TILES
from tests.cuda.loading import ARCHITECTURES, ON_HARDWARE

LANES = np.arange(32)[:, None]
BYTES = 2**16


@pytest.fixture(params=ARCHITECTURES[-1:] if ON_HARDWARE else ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def run_warp(gpu, tmp_path):
    """Runs statements that read the bytes `in` and write the bytes `out`. `tile` is shared memory."""

    def run(statements, given, dtype, architectures=range(75, 999), threads=32):
        device = gpu.open(0)
        if device.architecture not in architectures:
            pytest.skip(f"sm_{device.architecture} lacks it")
        body = f"""const int lane = threadIdx.x; char* in = (char*)memory; char* out = in + {BYTES};
            char* tile = shared_memory<char[{BYTES}]>(); await_previous_kernel(); {statements}"""
        code = kernel_code("probe", "common.cuh", "", body, threads, BYTES)
        (function,) = device.load([code], KernelCache(tmp_path))
        memory, host, stream = device.allocate(offsets_of([2 * BYTES])[-1]), device.pinned(2 * BYTES), device.stream()
        address = memory.address
        memory.divide([0], [2 * BYTES], 0)
        host[:], host[: given.nbytes] = 0, given.reshape(-1).view(np.uint8)
        stream.upload(address, host[:])
        stream.launch([KernelLaunch(function, code, (1, 1, 1), kernel_arguments(address, 0, 0, 0))])
        stream.download(host[:], address)
        stream.wait()
        return host[BYTES:].copy().view(dtype)

    return run


def test_half_precision_rounds_to_nearest_even_and_keeps_subnormals(run_warp):
    x = np.float32([*np.geomspace(1e-9, 7e4, 26), 2049, 2051, -0.0, np.inf, 65519, 65520])
    found = run_warp("write((float*)out + lane, widen(to_half(read((float*)in + lane))));", x, np.float32)
    with np.errstate(over="ignore"):
        assert found[:32].tobytes() == x.astype(np.float16).astype(np.float32).tobytes()


def test_an_asynchronous_copy_fills_its_tail_with_zeros(run_warp):
    x = np.random.default_rng(0).integers(1, 256, (32, 16), np.uint8)
    statements = """copy_async(tile + 16 * lane, in + 16 * lane, lane % 17); commit_copies(); await_copies<0>();
        __syncthreads(); write((Pack<int, 4>*)out + 31 - lane, ((Pack<int, 4>*)tile)[31 - lane]);"""
    np.testing.assert_array_equal(run_warp(statements, x, np.uint8)[:512], (x * (np.arange(16) < LANES % 17)).ravel())


@pytest.mark.parametrize("transposed", [False, True])
def test_load_matrices(run_warp, transposed):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    statements = f"""((Pack<int, 4>*)tile)[lane] = read((Pack<int, 4>*)in + lane); __syncthreads();
        Pack<unsigned, 4> parts; load_matrices<{int(transposed)}>(parts.at, tile + 16 * lane);
        write((Pack<unsigned, 4>*)out + lane, parts);"""
    expected = (matrices.mT if transposed else matrices).reshape(4, 32, 2).swapaxes(0, 1)
    np.testing.assert_array_equal(run_warp(statements, matrices, np.uint16)[:256], expected.ravel())


@pytest.mark.parametrize(("name", "dtype"), [("Half", np.float16), ("BFloat16", ml_dtypes.bfloat16)])
def test_multiply_matrices(run_warp, name, dtype):
    a, b = (np.random.default_rng(columns).integers(-9, 9, (16, columns)) for columns in (16, 8))
    group, pair = LANES // 4, LANES % 4 * 2
    left = a[group + np.array([0, 0, 8, 8] * 2), pair + np.array([0, 1, 0, 1, 8, 9, 8, 9])]
    right = b[pair + np.array([0, 1, 8, 9] * 2), group]
    statements = f"""using Parts = Pack<unsigned, 4>; Pack<float, 4> sums = {{{{1, 1, 1, 1}}}};
        const Parts a = read((Parts*)in + lane), b = read((Parts*)in + 32 + lane);
        multiply_matrices({name}{{}}, sums.at, a.at, b.at[0], b.at[1]); write((Pack<float, 4>*)out + lane, sums);"""
    found = run_warp(
        statements, np.stack([left, right]).astype(dtype), np.float32, range(75 if name == "Half" else 80, 999)
    )
    expected = (a @ b + 1)[group + np.array([0, 0, 8, 8]), pair + np.array([0, 1, 0, 1])]
    np.testing.assert_array_equal(found[:128], expected.ravel())


def test_multiply_matrices_in_tf32_rounds_to_nearest(run_warp):
    a, b = (np.random.default_rng(sum(shape)).integers(-9, 9, shape) for shape in ((16, 8), (8, 8)))
    group, place = LANES // 4, LANES % 4
    # Cutting off the last bits would give less than a whole number.
    left = a[group + np.array([0, 8, 0, 8]), place + np.array([0, 0, 4, 4])] * (1 - 2.0**-14)
    right = b[place + np.array([0, 4] * 2), group]
    statements = """using Parts = Pack<unsigned, 4>; Pack<float, 4> sums = {};
        Parts a = read((Parts*)in + lane), b = read((Parts*)in + 32 + lane);
        for (unsigned& each : a.at) each = to_tf32(each);
        multiply_matrices(0.0f, sums.at, a.at, b.at[0], b.at[1]); write((Pack<float, 4>*)out + lane, sums);"""
    found = run_warp(statements, np.float32([left, right]), np.float32, range(80, 999))
    expected = (a @ b)[group + np.array([0, 0, 8, 8]), 2 * place + np.array([0, 1, 0, 1])]
    np.testing.assert_array_equal(found[:128], expected.ravel())


@pytest.mark.parametrize("columns", sorted({tile.columns for tile in TILES[Unit.WARPGROUP]}))
def test_a_warpgroup_multiplies_swizzled_lines(run_warp, columns):
    lines = np.random.default_rng(columns).integers(-9, 9, (64 + columns, 64))
    statements = f"""float sums[{columns // 8}][4] = {{}};
        for (int i = lane; i < {8 * len(lines)}; i += 128) copy_async(tile + 16 * (i ^ i / 8 % 8), in + 16 * i, true);
        commit_copies(); await_copies<0>(); publish_to_warpgroups(); __syncthreads(); begin_products();
        UNROLLED for (int step = 0; step < 4; step++) start_product(Half{{}}, sums, tile, tile + 64 * 128, step);
        commit_products(); await_products<0>();
        UNROLLED for (int i = 0; i < {columns // 2}; i++) {{
            const int row = lane / 32 * 16 + lane % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
            settle(sums[i / 4][i % 4]); write((float*)out + row * {columns} + column, sums[i / 4][i % 4]);
        }}"""
    found = run_warp(statements, lines.astype(np.float16), np.float32, [90], threads=128)
    np.testing.assert_array_equal(found[: 64 * columns], (lines[:64] @ lines[64:].T).ravel())


def test_gelu_and_maximum(run_warp):
    x = np.float32([*np.linspace(-12, 12, 4090), 3e38, -3e38, 1e-30, np.inf, np.nan, 0])
    statements = """for (int i = lane; i < 4096; i += 32) {
        const float x = read((float*)in + i);
        write((float*)out + i, term::gelu(x)); write((float*)out + 4096 + i, term::maximum(0.0f, x)); }"""
    gelu, relu = run_warp(statements, x, np.float32)[:8192].reshape(2, -1)
    exact = np.array([each * math.erfc(-each / 2**0.5) / 2 for each in x.tolist()])
    scale = np.clip(np.abs(np.nan_to_num(x)), 1, None)
    np.testing.assert_allclose(gelu / scale, exact / scale, 0, 2.5e-7)
    np.testing.assert_array_equal(relu, np.maximum(0, x))
