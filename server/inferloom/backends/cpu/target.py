"""The instruction sets that kernels are generated for, and how many cores this process may use."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    # What a host must have to run it, in LLVM's spelling.
    needs: tuple[str, ...]
    vector_bits: int
    # A product's tile is this many vectors wide. Six rows of it, one row of B and an element of A fill the registers.
    tile_vectors: int
    has_half: bool = True
    cpu: str = "generic"
    features: str = ""
    # Whether its vector adders work beside its multipliers, and pairing has been timed on it.
    pairs: bool = False
    # Whether products skip the zeros that a ReLU leaves. Like pairing, that takes x86's multiply-add.
    skips_zeros: bool = False
    # Whether its second-level cache is too slow to feed the widest tiles.
    wants_tall_tiles: bool = False
    # Whether one 512-bit instruction lowers the core's clock for the next millisecond or so.
    throttles: bool = False
    # Whether its bfloat16 instruction, though present, multiplies more slowly than float32's.
    has_slow_bfloat16: bool = False
    # Whether it may use its own conversion to bfloat16, which takes subnormal numbers for 0 as its products do.
    rounds_to_bfloat16: bool = False

    def lanes(self, bits: int = 32) -> int:
        return self.vector_bits // bits

    @property
    def multiplies_bytes(self) -> bool:
        return ("avx512vnni" if self.vector_bits == 512 else "avxvnni") in self.needs

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.needs

    def narrowed(self) -> "Target":
        """The same processor, using half of each register."""
        return replace(_256_BITS, cpu=self.cpu, features=self.features)

    def extended(self, *features: str) -> "Target":
        return replace(self, needs=(*self.needs, *features))

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def runs_here(self) -> bool:
        features = llvm.get_host_cpu_features()
        return self.architecture == os.uname().machine and all(features.get(name) for name in self.needs)


_AVX2 = ("avx2", "fma", "f16c")
_EXTENSIONS = {"AVX-512": ("avx512vnni", "avx512bf16"), "AVX2": ("avxvnni",)}
_256_BITS = Target("AVX2", "x86_64", _AVX2, 256, 2)
# Widest first.
TARGETS = (
    Target("AVX-512", "x86_64", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"), 512, 4),
    _256_BITS,
    Target("SSE4.1", "x86_64", ("sse4.1",), 128, 2, has_half=False),
    Target("NEON", "aarch64", (), 128, 4),
)


@functools.cache
def host() -> Target | None:
    """The widest target that this machine runs, tuned for its processor."""
    target = next((each for each in TARGETS if each.runs_here), None)
    if target is None:
        return None
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    target = target.extended(*(name for name in _EXTENSIONS.get(target.name, ()) if features.get(name)))
    is_widest = target.vector_bits == 512
    return replace(
        target,
        cpu=cpu,
        features=features.flatten(),
        pairs=cpu == ("znver5" if is_widest else "znver3"),
        skips_zeros=target.name == "AVX2" or (is_widest and cpu.startswith("znver")),
        wants_tall_tiles=is_widest and not cpu.startswith("znver"),
        throttles=is_widest and cpu in ("skylake-avx512", "cascadelake"),
        has_slow_bfloat16=cpu.endswith("rapids"),
    )
