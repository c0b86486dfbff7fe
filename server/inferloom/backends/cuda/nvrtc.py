"""CUDA C to machine code, with no GPU and no toolkit. CuPy's own compiler is not used: it flushes subnormal numbers."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from inferloom.backends.cache import KernelCache
from inferloom.backends.cuda.kernels import HEADERS, OLDEST_ARCHITECTURE, Code
from inferloom.errors import Error, InvalidArgumentError, UnsupportedError

INSTALL_HINT = "install inferloom with its extra `cuda`, or `cuda13` for CUDA 13"
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--disable-warnings")
_COMPILERS = 16


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise UnsupportedError(f"NVRTC, which compiles the kernels, is not installed; {INSTALL_HINT}") from None
    return nvrtc


def version() -> str:
    return ".".join(map(str, _library().nvrtcVersion()[1:]))


def architectures() -> list[int]:
    return [each for each in _library().nvrtcGetSupportedArchs()[1] if each >= OLDEST_ARCHITECTURE]


def parse_architecture(name: str) -> int:
    known = {f"sm_{each}": each for each in architectures()}
    if name not in known:
        raise InvalidArgumentError(f"the architecture is {name!r}; expected one of {', '.join(known)}")
    return known[name]


def cubins(codes: Sequence[Code], architecture: int, cache: KernelCache) -> list[bytes]:
    setting = f"NVRTC {version()} sm_{architecture} {_OPTIONS} {_headers()}\n"

    def cubin(code: Code) -> bytes:
        return cache.get(setting + code.source, lambda: compile_source(code.source, architecture).cubin)

    with ThreadPoolExecutor(_COMPILERS, "inferloom-nvrtc") as threads:
        return list(threads.map(cubin, codes))


def compile_source(source: str, architecture: int, *options: str) -> Compiled:
    nvrtc, headers = _library(), _headers()
    # The suffix unlocks the warpgroup instructions, which no later architecture has.
    target = "sm_90a" if architecture == 90 else f"sm_{architecture}"
    words = [word.encode() for word in (f"--gpu-architecture={target}", *_OPTIONS, *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), [*headers.values()], [*headers])

    def fetch(measure: Any, get: Any) -> bytes:
        # The binding writes into the bytes that it is given.
        content = b" " * measure(program)[1]
        get(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(words), words)
        size = nvrtc.nvrtcGetProgramLogSize(program)[1]
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)[:-1].decode() if size > 1 else ""
        if status:
            raise Error(f"NVRTC could not compile a kernel for sm_{architecture}: {status.name}\n{log}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[:-1].decode()
        return Compiled(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {file.name.encode(): file.read_bytes() for file in sorted(HEADERS.glob("*.cu*"))}
