"""The main loops of the largest tiles stay lean in NVIDIA's own machine code, and nothing spills."""

import pytest

from benchmarks import sass
from tests.cuda.ptx import cuda_api
from tests.runtime.harness import build
from tests.runtime.kernel_cases import attention

pytestmark = pytest.mark.slow
_IMAGES = {"x": "float[n,256,h,w]"}
# Each with the most instructions for each HMMA. The assembler likes to unroll the few slabs of the 1x1.
MODELS = {
    "product": (build("y = MatMul(x, w)", {"x": "float[n,768]"}, {"w": "float[768,768]"}), 4),
    "1x1": (build("c = Conv(x, k); y = Relu(c)", _IMAGES, {"k": "float[128,256,1,1]"}), 4),
    "3x3": (build("c = Conv<pads=[1,1,1,1]>(x, k); y = Relu(c)", _IMAGES, {"k": "float[256,256,3,3]"}), 5.5),
    "attention": (
        attention("masked", "m = Add(s, mask); w = Softmax(m); y = MatMul(w, v)", 64, 64, mask="float[b,1,s,t]").model,
        14,
    ),
}


@pytest.fixture(autouse=True)
def stand_in_first():
    """NVRTC's bindings import the driver's, after which no test of this process could have the PTX device."""
    cuda_api.install()


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("name", MODELS)
def test_the_main_loop_is_mostly_products(name, architecture):
    model, most = MODELS[name]
    (code,) = sass.tuned_kernels(model, f"sm_{architecture}", on_warps=True, only_largest=True)
    *_, spilled, density = sass.cells(code, architecture)
    count, unit = density.split(" for each ")
    assert (spilled, unit) == (0, "HMMA") and float(count) <= most


def test_a_residual_does_not_spill_where_two_blocks_of_warpgroups_share_the_registers():
    body = "a = Conv(x, j); b = Conv(a, k, c); s = Add(b, a); r = Relu(s); y = Conv(r, l)"
    model = build(body, _IMAGES, dict.fromkeys("jkl", "float[256,256,1,1]") | {"c": "float[256]"})
    kernels = sass.tuned_kernels(model, "sm_90", on_warps=False, only_largest=False)
    (code,) = (code for code, name in kernels.items() if "Add" in name and sass.tile_of(code) == [128, 128])
    assert sass.cells(code, 90)[-3:-1] == [2, 0]
