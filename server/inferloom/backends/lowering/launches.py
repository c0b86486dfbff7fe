"""What a back end is asked to render. A launch stores one term at every position of its target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferloom.backends.lowering.terms import (
    FLOAT32,
    INDEX,
    INT32,
    Accumulator,
    Load,
    Reduce,
    SizeOf,
    Term,
    apply,
    load,
    walk,
)
from inferloom.backends.lowering.views import Buffer, View
from inferloom.graph import sizes
from inferloom.graph.sizes import Size
from inferloom.ops.windows import Slide

# In elements of 32 bits or more.
WIDEST_VECTOR = 16
# The lines of block-quantised weights that lie side by side.
PANEL = 64


@dataclass(frozen=True)
class Blocks:
    """Block-quantised weights, laid out as blocks.py describes."""

    codes: View
    scales: View
    # Zero points by block, or else the one that all share.
    zeros: View | None
    zero: float
    codebook: View | None
    bits: int
    block: int
    may_round_activations: bool

    @property
    def views(self) -> list[View]:
        return [each for each in (self.codes, self.scales, self.zeros, self.codebook) if each]

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def weight(self, line: Term, word: Term, place: Term) -> Term:
        """The one at `place` in a line's `word`, in float32."""

        def read(view: View, index: Term) -> Term:
            panel = line / PANEL
            return Load(view.buffer, 0, {}, panel * SizeOf(view.strides[0] - PANEL) + index * PANEL + line)

        shift = place * 8 if self.bits == 8 else place * 8 - place / 4 * 28
        bits = read(self.codes, word)
        code = (apply("shift_right", bits, shift.to(bits.dtype)) & 2**self.bits - 1).to(INT32)
        block = word / (self.block // self.per_word)
        value = load(self.codebook, [None], code.to(INDEX)) if self.codebook else code.to(FLOAT32)
        return (value - (read(self.zeros, block).to(FLOAT32) if self.zeros else self.zero)) * read(self.scales, block)


@dataclass(frozen=True)
class Product:
    """result = sum over the `taps` and over `depth` of a * b: a matrix product, or a convolution as an implicit one.

    Every axis of the target but `column` counts rows. The columns fall into groups, and group g reads the elements of
    `a` from g * depth on.
    """

    result: Accumulator
    # The first of `depth` adjacent elements, by row and tap, in the operands' type. A false guard stands for zeros.
    a: Load
    taps: dict[int, int]
    depth: Size
    # [*batch, group, *summed, column of the group]. The summed axes flatten to taps by depth.
    b: View
    # How many of the first axes of `b` are batch axes. They broadcast to the first axes of the target.
    batch_rank: int
    column: int
    # For 8-bit integers: what to take from every element of `a`, and from each of `b`, before they are multiplied.
    zero_points: tuple[Term, View] | None = None
    # For a convolution: the image that `a` reads, and the window. `a` and `taps` say the same in general terms.
    image: tuple[View, Sequence[Slide]] | None = None
    # Whether its operands may not be rounded, whatever precision is asked for.
    is_exact: bool = False
    # Weights that stay quantised. `b` then has no memory, and only gives their shape.
    blocks: Blocks | None = None


class Depthwise(Reduce):
    """The sum over the taps of a depthwise convolution, which also says what it is made of.

    The channels of `image` are adjacent. `weights` is [channel, 1, *taps], and dense with its channels last.
    """

    def __init__(self, taps: dict[int, int], body: Term, image: View, window: Sequence[Slide], weights: View) -> None:
        super().__init__("add", 0, taps, body)
        self.image, self.window, self.weights = image, window, weights


@dataclass(frozen=True)
class Attention:
    """result = softmax(score(q . k)) . v, for a target of [*batch, query, channel], in float32."""

    result: Accumulator
    # Each is the first of a row's adjacent elements. Rows of `k` and `v` follow the axis `key`, and so does the score.
    q: Load
    k: Load
    v: Load
    # The product of a query and a key, and what goes into the softmax: that scaled, capped and masked.
    product: Accumulator
    score: Term
    key: int
    keys: Size
    depth: int
    # Whether a row whose softmax is NaN gives zeros, and whether one whose scores are all minus infinity does.
    zero_nan: bool = False
    zero_empty: bool = False
    # Outside these keys, the first and the one past the last, a query's scores are minus infinity and may be skipped.
    bounds: tuple[Term, Term] | None = None


@dataclass(frozen=True)
class Supplied:
    """A plugin's CUDA source, which computes all its outputs at the first one's launch. Others render the terms."""

    source: str
    # Dense and in C order, with only the type of an input that is left out.
    inputs: tuple[View | np.dtype, ...]
    outputs: tuple[View, ...]
    attributes: tuple[int | float, ...]
    is_first: bool


@dataclass(frozen=True)
class Descent:
    """result = the leaf that a row reaches in a tree, for a target of [tree, row].

    A node is negative if it is a leaf. `child` is the one after the node `result`, and a leaf is its own child.
    """

    result: Accumulator
    root: Term
    child: Term
    # About how many steps one takes at most.
    depth: int


Core = Product | Attention | Descent | Supplied


@dataclass(frozen=True)
class Launch:
    layers: tuple[str, ...]
    name: str
    target: View
    term: Term
    # What computes the `Accumulator` in `term`, which is then its epilogue.
    core: Core | None = None

    @property
    def extents(self) -> dict[int, Size]:
        """The target's axes, slowest first."""
        return {axis: self.target.shape[axis] for axis in self.target.order}

    @property
    def cost(self) -> tuple[Size, Size]:
        """The operations of its core, and the bytes that it reads and writes, for a profile."""
        core, count = self.core, sizes.product(self.target.shape)
        roots, operations, moved = [self.term], 0 * count, count * self.target.dtype.itemsize
        if isinstance(core, Product):
            roots.append(core.a)
            operations = 2 * count * core.depth * math.prod(core.taps.values())
            moved += sum(
                sizes.product(b.shape) * b.dtype.itemsize for b in (core.blocks.views if core.blocks else [core.b])
            )
        elif isinstance(core, Attention):
            roots += [core.q, core.k, core.v]
            operations = 2 * core.keys * (count + sizes.product(self.target.shape[:-1]) * core.depth)
        read: dict[Buffer, Size] = {}
        for term in walk(*roots):
            if isinstance(term, Load):
                # A gather, or a slice, reads no more of a buffer than it writes.
                is_all = term in roots[1:] or not term.axes <= self.extents.keys()
                read[term.buffer] = term.buffer.count if is_all else sizes.minimum(term.buffer.count, count)
        return operations, moved + sum(elements * buffer.dtype.itemsize for buffer, elements in read.items())


@dataclass(frozen=True)
class Store:
    """`target` = `term` at every position of `extents`, slowest first. Where the target's guard is false, nothing.

    The positions are independent: none writes an element that another reads or writes.
    """

    target: Load
    term: Term
    extents: dict[int, Size]
    # The same sum, if it is a product by weights whose rows are the sweep's last line axis and whose batch is the rest.
    # The target's rows are then adjacent elements, with room up to a multiple of WIDEST_VECTOR.
    product: Product | None = None


@dataclass(frozen=True)
class Ranking:
    """For each line of a sweep, the positions of its `count` largest keys, best first. Of equals, the first is better.

    A key that is not above `least` takes no place, and places that are left over keep what they held.
    """

    # Never NaN. It follows the lines and `axis`, which is `size` long.
    key: Term
    axis: int
    size: Size
    least: Term | None
    # [*lines, count], with the last axis adjacent.
    places: View


@dataclass(frozen=True)
class Sweep:
    """Work that has to be done in order: a scatter, a running total, a selection or a recurrence.

        for each position of `lines`        independent, so they may be shared out
            for each position of `steps`    in order, slowest axis first; along one axis, only while `goes_on` holds
                for each of `stores`        in order; each sees all that those before it wrote

    Memory changes as it runs, so no value that one store loads may be kept for another.
    """

    layers: tuple[str, ...]
    name: str
    lines: dict[int, Size]
    steps: dict[int, Size]
    stores: tuple[Store, ...]
    goes_on: Term | None = None
    # What the stores amount to, for a back end that would rather sort.
    ranking: Ranking | None = None

    @property
    def cost(self) -> tuple[Size, Size]:
        """Like a launch's. Memory that stores read again at every step is counted once."""
        terms = walk(*(term for store in self.stores for term in (store.target, store.term)))
        buffers = {term.buffer for term in terms if isinstance(term, Load)}
        return 0, sum(buffer.count * buffer.dtype.itemsize for buffer in buffers)


@dataclass
class Jump:
    """A request for which `condition` holds goes on at the launch numbered `target`."""

    layers: tuple[str, ...]
    name: str
    condition: Term
    target: int
    # What a loop fills bit by bit. Named before the loop, it shares its memory with nothing inside.
    holds: Sequence[Buffer] = ()
    cost: tuple[Size, Size] = (0, 0)
