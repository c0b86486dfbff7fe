"""What a back end is asked to render. A launch stores one term at every position of its target."""

from dataclasses import dataclass

from inferloom.backends.lowering.terms import Given, Load, Term
from inferloom.backends.lowering.views import View
from inferloom.graph.sizes import Size


@dataclass(frozen=True)
class Product:
    """result = sum over the `taps` and over `depth` of a * b: a matrix product, or a convolution as an implicit one.

    Every axis of the target but `column` counts rows. The columns fall into groups, and group g reads the elements of
    `a` from g * depth on.
    """

    result: Given
    # The first of `depth` adjacent elements, by row and tap, in the type of `result`. A false guard stands for zeros.
    a: Load
    taps: dict[int, int]
    depth: Size
    # [*batch, group, *summed, column of the group]. The summed axes flatten to taps by depth.
    b: View
    # How many of the first axes of `b` are batch axes. They broadcast to the first axes of the target.
    batch_rank: int
    column: int


@dataclass(frozen=True)
class Attention:
    """result = softmax(scale * q . k + mask) . v, for a target of [*batch, query, channel], in float32."""

    result: Given
    # Each is the first of a row's adjacent elements. Rows of `k` and `v` follow the axis `key`, and so does the mask.
    q: Load
    k: Load
    v: Load
    mask: Term | None
    key: int
    keys: Size
    depth: int
    scale: float
    # Whether a row whose softmax is NaN gives zeros.
    zero_nan: bool


@dataclass(frozen=True)
class Launch:
    layers: tuple[str, ...]
    name: str
    target: View
    term: Term
    # What computes the `Given` in `term`.
    core: Product | Attention | None = None

    @property
    def extents(self) -> dict[int, Size]:
        """The target's axes, slowest first."""
        return {axis: self.target.shape[axis] for axis in self.target.order}
