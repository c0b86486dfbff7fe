"""Chooses the kernels for a launch: on tensor cores if it can, else tiled, else plain loops."""

from collections.abc import Callable, Iterator

import numpy as np

from inferloom.backends.cuda.attention import attention_kernel, unfused_attention
from inferloom.backends.cuda.elements import unrendered
from inferloom.backends.cuda.integers import in_bytes
from inferloom.backends.cuda.kernels import Family, Kernel, Unit
from inferloom.backends.cuda.loops import descent_kernel, loop_kernel, sweep_kernel
from inferloom.backends.cuda.products import packed, plain_product, product_kernel
from inferloom.backends.cuda.quantised import records_of, suits_records
from inferloom.backends.cuda.supplied import supplied_kernel, supplied_refusal
from inferloom.backends.lowering.launches import Attention, Descent, Launch, Product, Supplied, Sweep


def refusal(launch: object) -> str | None:
    if isinstance(launch, Sweep):
        return unrendered(term for store in launch.stores for term in (store.target, store.term))
    if not isinstance(launch, Launch):
        return f"it has no kernel for {type(launch).__name__}"
    core = launch.core
    if isinstance(core, Supplied):
        return supplied_refusal(core)
    if isinstance(core, Descent):
        return unrendered([core.root, core.child])
    if core is not None and type(core) not in (Product, Attention):
        return f"it has no kernel for {type(core).__name__}"
    inner = [core.a] if isinstance(core, Product) else [core.score] if isinstance(core, Attention) else []
    return unrendered([launch.term, *inner])


def kernels_for(launch: Launch | Sweep, architecture: int, trusts: Callable[[Family], bool]) -> Iterator[Kernel]:
    if isinstance(launch, Sweep):
        yield sweep_kernel(launch)
    elif isinstance(core := launch.core, Product):
        yield from _product_kernels(launch, core, architecture, trusts)
    elif isinstance(core, Attention):
        families = filter(trusts, _families("attention", core.q.buffer.dtype, architecture))
        if fused := next(filter(None, (attention_kernel(launch, core, each, architecture) for each in families)), None):
            yield fused
        else:
            for part in unfused_attention(launch, core):
                yield from kernels_for(part, architecture, trusts)
    elif isinstance(core, Descent):
        yield descent_kernel(launch, core)
    elif isinstance(core, Supplied):
        yield from [supplied_kernel(launch.name, core)] if core.is_first else []
    else:
        yield loop_kernel(launch)


def _product_kernels(
    launch: Launch, core: Product, architecture: int, trusts: Callable[[Family], bool]
) -> list[Kernel]:
    dtype = core.a.buffer.dtype
    if core.zero_points and trusts(family := Family("product", dtype, Unit.WARP)):
        form = in_bytes(launch, core)
        if form and (kernel := product_kernel(form.launch, form.product, form.b, family, architecture)):
            return [*map(loop_kernel, form.before), kernel]
    b, packing = packed(launch, core, np.dtype(np.int16) if core.zero_points else dtype)
    if core.blocks and suits_records(core) and trusts(family := Family("quantised product", dtype, Unit.WARP)):
        records = records_of(core.blocks)
        if kernel := product_kernel(launch, core, b, family, architecture, records):
            return [kernel]
    allowed = (each for each in _families("product", b.dtype, architecture) if not (each.is_tf32 and core.is_exact))
    tuned = (product_kernel(launch, core, b, family, architecture) for family in filter(trusts, allowed))
    kernel = next(filter(None, tuned), None) or loop_kernel(plain_product(launch, core, b))
    return [loop_kernel(packing), kernel] if packing else [kernel]


def _families(kind: str, dtype: np.dtype, architecture: int) -> list[Family]:
    """The best first."""
    is_half, is_product = dtype.itemsize == 2, kind == "product"
    can = {
        Unit.WARPGROUP: architecture == 90 and is_half and is_product,
        Unit.WARP: dtype == np.float16 or (architecture >= 80 and (is_half or (is_product and dtype == np.float32))),
        Unit.PLAIN: True,
    }
    return [Family(kind, dtype, unit) for unit in can if can[unit] and dtype.kind != "i"]
