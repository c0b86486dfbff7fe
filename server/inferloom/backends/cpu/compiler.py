"""From LLVM IR, through the cache, to machine code in this process."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Iterator, Sequence

import llvmlite
import llvmlite.binding as llvm

from inferloom.backends.cache import KernelCache
from inferloom.backends.cpu import codegen
from inferloom.backends.cpu.compile_queue import QUEUE, Compilation
from inferloom.backends.cpu.target import Target
from inferloom.errors import UnsupportedError


class Library:
    """Loaded functions. They are unmapped when the last reference to this goes."""

    def __init__(self, objects: Sequence[bytes], target: Target) -> None:
        if not _may_execute():
            raise UnsupportedError(
                "the cpu back end runs code that it compiles, and this process may not make memory executable; "
                "allow that (with systemd, MemoryDenyWriteExecute=no), or choose another with --backends"
            )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), codegen.target_machine(_processor(target)))
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address: int = self._engine.get_function_address(name)
        assert address, f"{name} was not compiled"
        return address

    def keep_for_ever(self) -> None:
        self._engine.detach()


class Build:
    """Objects that are compiled on other cores while their owner goes on."""

    def __init__(self, cache: KernelCache) -> None:
        self._cache = cache
        self._compilations: dict[str, Compilation] = {}
        self._new: list[str] = []

    def add(self, identity: str, source: Callable[[], str], target: Target) -> Compilation:
        """`identity` decides the source, which is written only if the cache has no object for it."""
        if (recipe := f"{toolchain(target)}\n{identity}") not in self._compilations:
            code = self._cache.find(recipe)
            self._compilations[recipe] = Compilation("" if code else source(), _processor(target), code)
            if not code:
                self._new.append(recipe)
                QUEUE.submit(self._compilations[recipe])
        return self._compilations[recipe]

    def finish(self, progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Afterwards each has its code."""
        compilations = [self._compilations[recipe] for recipe in self._new]
        while QUEUE.finish(compilations):
            progress(sum(each.code is not None for each in compilations), len(compilations))
        for recipe, compilation in zip(self._new, compilations, strict=True):
            self._cache.put(recipe, code_of(compilation))
        self._new.clear()
        self._cache.trim()

    def abandon(self) -> None:
        QUEUE.withdraw(self._compilations.values())


@contextlib.contextmanager
def building(cache: KernelCache) -> Iterator[Build]:
    with contextlib.ExitStack() as stack:
        stack.callback((build := Build(cache)).abandon)
        yield build


def code_of(compilation: Compilation) -> bytes:
    assert compilation.code is not None
    return compilation.code


def toolchain(target: Target) -> str:
    """All that object code depends on beyond its source."""
    return f"{llvmlite.__version__} {codegen.TUNING} {target}"


def compile_object(source: str, target: Target) -> bytes:
    return codegen.generate(source, _processor(target))


def _processor(target: Target) -> codegen.Processor:
    features = target.features or ",".join(f"+{name}" for name in target.needs)
    return codegen.Processor(target.triple, target.cpu, features)


@functools.cache
def _may_execute() -> bool:
    """LLVM does not notice a refusal, and the first call would crash."""
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        return not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)
