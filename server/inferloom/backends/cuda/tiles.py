"""The tiles that a product is compiled with. Those of one family give the same bits, and timing picks among them."""

from collections.abc import Iterator
from typing import NamedTuple

from inferloom.backends.cuda.kernels import Family, Unit, most_shared_bytes
from inferloom.graph.sizes import Size


class Problem(NamedTuple):
    """What is known of a product when it is compiled."""

    is_tall: bool
    columns: Size
    taps: int
    # The padded depth of one tap.
    run: Size
    # How many axes a row's position has.
    axes: int
    has_light_epilogue: bool
    # Into how many parts the depth is split.
    parts: int
    # The bytes of eight columns in a slab, if B stays quantised there.
    record_bytes: int | None


class Tile(NamedTuple):
    """The parameters of the template in product.cu, in its order."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    slab_bytes: int
    stages: int
    blocks: int
    # A tile that is listed with several has one for each part of the depth.
    teams: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across * self.teams

    @property
    def most_lanes(self) -> int:
        """The columns that one thread has."""
        return self.columns // self.warps_across // 4

    def shared_bytes(self, problem: Problem) -> int:
        words = 3 + -(-problem.taps // 64) + max(problem.axes, 1)
        lines = (
            -(-(self.columns // 8) * problem.record_bytes // self.slab_bytes) if problem.record_bytes else self.columns
        )
        return self.teams * self.stages * (self.rows + lines) * self.slab_bytes + self.rows * 16 * -(-words // 2)


# Small tiles spread a small product over the device, with many stages to hide the wait for memory. Large ones read
# less for each multiplication. A product that is not tall has only the second. Those of 16 rows are for decoding.
TILES = {
    Unit.WARPGROUP: [
        Tile(64, 16, 4, 1, 128, 8, 2),
        Tile(64, 64, 4, 1, 128, 4, 3),
        Tile(64, 32, 4, 1, 128, 8, 2),
        Tile(128, 64, 8, 1, 128, 4, 2),
        Tile(128, 128, 8, 1, 128, 3, 2),
        Tile(128, 192, 8, 1, 128, 5, 1),
        Tile(128, 256, 8, 1, 128, 4, 1),
        Tile(64, 16, 4, 1, 128, 5, 1, teams=4),
    ],
    Unit.WARP: [
        Tile(32, 32, 2, 2, 128, 6, 2),
        Tile(64, 64, 2, 2, 128, 3, 2),
        Tile(128, 64, 4, 2, 128, 3, 2),
        Tile(128, 128, 2, 4, 128, 3, 2),
        Tile(16, 64, 1, 4, 128, 8, 2),
        Tile(16, 32, 1, 2, 128, 8, 1, teams=4),
    ],
    Unit.PLAIN: [
        Tile(32, 32, 2, 2, 128, 4, 2),
        Tile(64, 64, 2, 2, 64, 3, 2),
        Tile(128, 64, 4, 2, 64, 3, 1),
        Tile(128, 128, 2, 4, 64, 3, 1),
        Tile(16, 64, 1, 4, 128, 4, 2),
        Tile(16, 32, 1, 2, 128, 6, 1, teams=4),
    ],
}


# A thread that takes the parts of the depth in turn holds two sets of sums.
_MOST_SPLIT_SUMS = 64


def parts_of(depth: int, columns: int, itemsize: int, is_quantised: bool) -> int:
    """A split lets a product of few rows and columns fill the device, and costs one of many rows its widest tiles.

    It settles the order of the sums, so it follows from the weights alone.
    """
    is_narrow = (depth >= 512 and columns <= 8192) if is_quantised else (depth >= 2048 and depth > 4 * columns)
    # Each part is whole slabs of every tile.
    return next((parts for parts in (4, 2) if is_narrow and depth * itemsize % (128 * parts) == 0), 1)


def tiles_for(problem: Problem, family: Family, architecture: int) -> Iterator[Tile]:
    tiles = TILES[family.unit]
    if not problem.is_tall or family.dtype.itemsize == 8:
        tiles = tiles[1:2]
    for tile in tiles:
        # Half of such a tile would lie past the last column.
        if tile is not tiles[0] and isinstance(problem.columns, int) and 2 * problem.columns <= tile.columns:
            continue
        if tile.teams > 1:
            if problem.parts == 1:
                continue
            tile = tile._replace(teams=problem.parts)
        elif problem.taps > 1 and (tile.rows == 16 or tile.columns == 256):
            # A window has many rows, and following it takes registers that the widest tile lacks.
            continue
        elif problem.parts > 1 and (sums := tile.rows * tile.columns // tile.threads) >= _MOST_SPLIT_SUMS:
            if sums > _MOST_SPLIT_SUMS:
                continue
            tile = tile._replace(blocks=1)
        if fitted := _fitted(tile, problem, family, architecture):
            yield fitted


def _fitted(tile: Tile, problem: Problem, family: Family, architecture: int) -> Tile | None:
    """With the deepest slabs that leave room for its blocks, or else for fewer blocks."""
    # Before sm_80 a copy is not asynchronous, and further stages would gain nothing.
    most_stages = tile.stages if architecture >= 80 else 2
    if isinstance(problem.run, int):
        slabs = -(-problem.taps * problem.run * family.dtype.itemsize // (tile.slab_bytes * tile.teams))
        most_stages = min(most_stages, slabs + 2 if slabs > 2 else max(slabs + 1, 2))
    depths = [tile.slab_bytes] if family.unit is Unit.WARPGROUP or problem.record_bytes else [tile.slab_bytes, 64]
    for blocks in range(tile.blocks if problem.has_light_epilogue else 1, 0, -1):
        for slab_bytes in depths:
            for stages in range(most_stages, min(most_stages, 3) - 1, -1):
                fitted = tile._replace(slab_bytes=slab_bytes, stages=stages, blocks=blocks)
                if fitted.shared_bytes(problem) <= most_shared_bytes(architecture, blocks):
                    return fitted
    return None
