"""One warp through each wrapper in hardware.cuh, against what the PTX manual says it gives.

The emulator never runs the wrappers themselves. On a GPU this shows whether the two agree.
"""

import ml_dtypes
import numpy as np
import pytest

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.device import Call, offsets_of
from inferloom.backends.cuda.kernels import kernel_arguments, kernel_code

LANES = np.arange(32)[:, None]
BYTES = 2048


@pytest.fixture
def run_warp(driver, tmp_path):
    """Runs statements that read the bytes `in` and write the bytes `out`. `tile` is shared memory."""

    def run(statements, given, dtype, oldest=75):
        device = driver.open(0)
        if device.architecture < oldest:
            pytest.skip(f"it needs sm_{oldest}")
        body = f"""const int lane = threadIdx.x; char* in = (char*)memory; char* out = in + {BYTES};
            char* tile = shared_memory<char[{BYTES}]>(); {statements}"""
        code = kernel_code("probe", "common.cuh", "", body, 32, BYTES)
        (function,) = device.load([code], KernelCache(tmp_path))
        memory, host, stream = device.allocate(offsets_of([2 * BYTES])[-1]), device.pinned(2 * BYTES), device.stream()
        (address,) = memory.divide([2 * BYTES])
        host[:], host[: given.nbytes] = 0, given.reshape(-1).view(np.uint8)
        stream.upload(address, host[:])
        stream.launch([Call(function, code, (1, 1), kernel_arguments(address, 0, 0))])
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
    found = run_warp(statements, np.stack([left, right]).astype(dtype), np.float32, oldest=80)
    expected = (a @ b + 1)[group + np.array([0, 0, 8, 8]), pair + np.array([0, 1, 0, 1])]
    np.testing.assert_array_equal(found[:128], expected.ravel())
