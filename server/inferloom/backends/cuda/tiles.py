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


class Tile(NamedTuple):
    """The parameters of the template in product.cu, in its order."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    slab_bytes: int
    stages: int
    blocks: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def most_lanes(self) -> int:
        """The columns that one thread has."""
        return self.columns // self.warps_across // 4

    def shared_bytes(self, problem: Problem) -> int:
        words = 3 + -(-problem.taps // 64) + max(problem.axes, 1)
        return self.stages * (self.rows + self.columns) * self.slab_bytes + self.rows * 16 * -(-words // 2)


# Small tiles spread a small product over the device, with many stages to hide the wait for memory. Large ones read
# less for each multiplication. A product that is not tall has only the second.
TILES = {
    Unit.WARPGROUP: [
        Tile(64, 16, 4, 1, 128, 8, 2),
        Tile(64, 64, 4, 1, 128, 4, 3),
        Tile(64, 32, 4, 1, 128, 8, 2),
        Tile(128, 64, 8, 1, 128, 4, 2),
        Tile(128, 128, 8, 1, 128, 3, 2),
        Tile(128, 192, 8, 1, 128, 5, 1),
        Tile(128, 256, 8, 1, 128, 4, 1),
    ],
    Unit.WARP: [
        Tile(32, 32, 2, 2, 128, 6, 2),
        Tile(64, 64, 2, 2, 128, 3, 2),
        Tile(128, 64, 4, 2, 128, 3, 2),
        Tile(128, 128, 2, 4, 128, 3, 2),
    ],
    Unit.PLAIN: [
        Tile(32, 32, 2, 2, 128, 4, 2),
        Tile(64, 64, 2, 2, 64, 3, 2),
        Tile(128, 64, 4, 2, 64, 3, 1),
        Tile(128, 128, 2, 4, 64, 3, 1),
    ],
}


def tiles_for(problem: Problem, family: Family, architecture: int) -> Iterator[Tile]:
    tiles = TILES[family.unit]
    if not problem.is_tall or family.dtype.itemsize == 8:
        tiles = tiles[1:2]
    for tile in tiles:
        # Half of such a tile would lie past the last column.
        if tile is not tiles[0] and isinstance(problem.columns, int) and 2 * problem.columns <= tile.columns:
            continue
        if fitted := _fitted(tile, problem, family, architecture):
            yield fitted


def _fitted(tile: Tile, problem: Problem, family: Family, architecture: int) -> Tile | None:
    """With the deepest slabs that leave room for its blocks, or else for fewer blocks."""
    # Before sm_80 a copy is not asynchronous, and further stages would gain nothing.
    most_stages = tile.stages if architecture >= 80 else 2
    if isinstance(problem.run, int):
        slabs = -(-problem.taps * problem.run * family.dtype.itemsize // tile.slab_bytes)
        most_stages = min(most_stages, slabs + 2 if slabs > 2 else max(slabs + 1, 2))
    depths = [tile.slab_bytes] if family.unit is Unit.WARPGROUP else [tile.slab_bytes, 64]
    for blocks in range(tile.blocks if problem.has_light_epilogue else 1, 0, -1):
        for slab_bytes in depths:
            for stages in range(most_stages, min(most_stages, 3) - 1, -1):
                fitted = tile._replace(slab_bytes=slab_bytes, stages=stages, blocks=blocks)
                if fitted.shared_bytes(problem) <= most_shared_bytes(architecture, blocks):
                    return fitted
    return None
