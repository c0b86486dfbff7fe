"""The kernel for a plugin's CUDA source: it hands each request's tensors to the source's function `kernel`."""

import numpy as np

from inferloom.backends.cuda.elements import STORED_TYPES, Body, kernel_row, literal, new_arguments
from inferloom.backends.cuda.kernels import Kernel, Variant, kernel_code
from inferloom.backends.lowering.binding import Address
from inferloom.backends.lowering.launches import Supplied
from inferloom.backends.lowering.terms import FLOAT32, INDEX
from inferloom.backends.lowering.views import View
from inferloom.graph import sizes

# As in supplied.cuh.
_THREADS, _HIGHEST_RANK = 256, 8
_SHARED_BYTES = 8 * _THREADS // 32


def supplied_refusal(core: Supplied) -> str | None:
    rank = max(len(view.shape) for view in (*core.inputs, *core.outputs) if isinstance(view, View))
    return f"a plugin's kernel takes tensors of up to {_HIGHEST_RANK} axes" if rank > _HIGHEST_RANK else None


def supplied_kernel(name: str, core: Supplied) -> Kernel:
    arguments = new_arguments()
    body = Body(arguments)

    def tensor(view: View | np.dtype) -> str:
        if not isinstance(view, View):
            return f"supplied::Tensor<{STORED_TYPES[view.name]}>{{}}"
        data, size = body.argument(Address(view.buffer, view.offset)), body.size(sizes.product(view.shape))
        shape = ", ".join(map(body.size, view.shape))
        return f"supplied::Tensor<{STORED_TYPES[view.dtype.name]}>{{{data}, {size}, {len(view.shape)}, {{{shape}}}}}"

    numbers = [literal(each, INDEX if isinstance(each, int) else FLOAT32) for each in core.attributes]
    body.add(f"plugin::kernel({', '.join([*map(tensor, (*core.inputs, *core.outputs)), *numbers])});")
    text = (
        "if (blockIdx.y >= batch.count()) return;\nconst Request request = batch.request(blockIdx.y);\n"
        f"await_previous_kernel();\nif (request.units() == 0) return;\n{body}"
    )
    source = f'namespace plugin {{\nusing namespace supplied;\n#line 1 "plugin.cu"\n{core.source}\n}}'
    code = kernel_code("plugin", "supplied.cuh", source, text, _THREADS, _SHARED_BYTES)
    units = sum(sizes.product(view.shape) for view in core.outputs)
    return Kernel(name, [Variant(code, _THREADS)], kernel_row(units, arguments))
