"""What scikit-learn's exporter takes from ONNX Runtime: tokens, hashes and distances."""

from inferloom.ops.base import INTERNAL, Call
from inferloom.ops.composing import Wire, Writer
from inferloom.ops.contrib.base import contrib

# With more features than this, distances are worth a matrix product.
_MOST_SUBTRACTED = 64


@contrib("Tokenizer")
def _tokenizer(
    g: Writer,
    call: Call,
    x: Wire,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: list[str] | None = None,
    tokenexp: str | None = None,
) -> Wire:
    return g.Tokenise(x, domain=INTERNAL, **call.attributes)


@contrib("MurmurHash3")
def _murmur_hash(g: Writer, call: Call, x: Wire, *, positive: int = 1, seed: int = 0) -> Wire:
    return g.Hash(x, domain=INTERNAL, positive=positive, seed=seed)


@contrib("CDist")
def _distances(g: Writer, call: Call, x: Wire, points: Wire, *, metric: str = "sqeuclidean") -> Wire:
    if metric not in ("euclidean", "sqeuclidean"):
        raise NotImplementedError(f"its metric {metric} is not supported")
    if points.rank == x.rank == 2 and isinstance(features := points.shape[1], int) and features > _MOST_SUBTRACTED:
        # Round their middle, fewer digits cancel.
        middle = g.ReduceMean(points, [0])
        x, points = x - middle, points - middle
        lengths = g.ReduceSumSquare(x, [1]) + g.ReduceSumSquare(points, [1], keepdims=0)
        squares = g.Relu(g.Gemm(x, points, alpha=-2.0, transB=1) + lengths)
    else:
        squares = g.SquaredDistances(x, points, domain=INTERNAL)
    return g.Sqrt(squares) if metric == "euclidean" else squares
