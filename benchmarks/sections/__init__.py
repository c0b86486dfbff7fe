"""The tables that the benchmarks print, one to a file, in the order in which they run."""

from benchmarks.sections import (
    batching,
    engine,
    files,
    gradient,
    loading,
    precision,
    scaling,
    served,
    sessions,
    shapes,
    streaming,
    symbols,
    transport,
    variety,
)

SECTIONS = {
    "engine": engine.SECTION,
    "precision": precision.SECTION,
    "batching": batching.SECTION,
    "shapes": shapes.SECTION,
    "sessions": sessions.SECTION,
    "control": streaming.CONTROL_FLOW,
    "state": streaming.STATE,
    "loading": loading.SECTION,
    "scaling": scaling.SECTION,
    "idle": scaling.IDLE,
    "variety": variety.SECTION,
    "files": files.SECTION,
    "gradient": gradient.SECTION,
    "symbols": symbols.SECTION,
    "served": served.SECTION,
    "transport": transport.SECTION,
}
