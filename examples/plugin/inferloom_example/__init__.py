"""Scales embeddings to unit length in one kernel, in place of the layers that torch.nn.functional.normalize exports."""

from importlib import resources

from inferloom.plugins import Call, Element, Loop, Match, Operand, Registry, TensorInfo

PLUGIN_API = 1


def register(registry: Registry) -> None:
    registry.add_prototype(
        "example.Normalise",
        doc="Divides each row by its Euclidean length, or by epsilon if that is more.",
        inputs=["x"],
        attributes={"epsilon": 1e-12},
        types=["float32", "float16", "bfloat16"],
        shapes=shapes,
        loops=loops,
        cuda=resources.files(__name__).joinpath("normalise.cu").read_text(encoding="utf-8"),
    )
    registry.add_fusing_rule(
        "fuse_normalise",
        pattern="Div(x, Expand(Clip(length := ReduceL2(x, ..., keepdims=1), epsilon), shape))",
        conditions={
            "the length is not taken along the last axis alone": is_along_rows,
            "the least length is not a constant": lambda match: match["epsilon"].constant is not None,
        },
        replacement="example.Normalise(x)",
        attributes=lambda match: {"epsilon": match["epsilon"].constant.item()},
    )


def shapes(call: Call, x: TensorInfo) -> tuple:
    if not x.shape:
        raise ValueError("its input is a scalar, which has no rows")
    return x.shape


def loops(call: Call, loop: Loop, x: Operand) -> Element:
    *row, column = loop.index
    squares = loop.sum(x.shape[-1], lambda k: x[*row, k] * x[*row, k])
    return x[*row, column] / squares.sqrt().maximum(call["epsilon"])


def is_along_rows(match: Match) -> bool:
    shape = match["x"].shape
    return shape is not None and match.parameter("length", "axes") in ([-1], [len(shape) - 1])
