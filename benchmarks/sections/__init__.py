"""The tables that the benchmarks print, one to a file, in the order in which they run."""

from benchmarks.sections import batching, engine, loading, shapes, variety

SECTIONS = {
    "engine": engine.SECTION,
    "batching": batching.SECTION,
    "shapes": shapes.SECTION,
    "loading": loading.SECTION,
    "variety": variety.SECTION,
}
