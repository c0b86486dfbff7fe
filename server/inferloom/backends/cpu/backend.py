"""Chooses a kernel for each launch, packs its weights, and loads the code."""

import functools
import hashlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inferloom.backends import lowering
from inferloom.backends.base import Backend, Progress, Settings, Stage, Step
from inferloom.backends.cache import KernelCache, release_digest
from inferloom.backends.cpu.abi import ENTRY, Kernel
from inferloom.backends.cpu.attention import attention_kernel
from inferloom.backends.cpu.block_microkernels import Microkernels
from inferloom.backends.cpu.compile_queue import Compilation
from inferloom.backends.cpu.compiler import Build, Library, building, code_of, toolchain
from inferloom.backends.cpu.depthwise import depthwise_kernel
from inferloom.backends.cpu.descents import descent_kernel
from inferloom.backends.cpu.jumps import TARGET, jump_kernel, kept_through
from inferloom.backends.cpu.loops import loop_kernel, sweep_kernel
from inferloom.backends.cpu.memory import Memory, Weights, adopt
from inferloom.backends.cpu.methods import BFLOAT16, product_kernels
from inferloom.backends.cpu.microkernels import WORD
from inferloom.backends.cpu.overwriting import overwritten
from inferloom.backends.cpu.pool import the_pool
from inferloom.backends.cpu.recurrence import has_tiles, recurrent_kernel
from inferloom.backends.cpu.sorting import sorting_kernel
from inferloom.backends.cpu.sparse import rectified
from inferloom.backends.cpu.stage import Compiled, CompiledStep, CpuStage, Resources
from inferloom.backends.cpu.target import Target, host
from inferloom.backends.cpu.transposing import transposing_kernel
from inferloom.backends.lowering import Program
from inferloom.backends.lowering.binding import Address, Argument
from inferloom.backends.lowering.launches import Attention, Descent, Jump, Launch, Product, Sweep
from inferloom.backends.lowering.terms import BOOL, FLOAT32, Check, Constant, Load, working_type
from inferloom.backends.lowering.views import Buffer, View
from inferloom.cgroup import usable_cores
from inferloom.graph.facts import fact

_log = logging.getLogger(__name__)

# Operations and bytes that take a few microseconds.
_SLIGHT_WORK = 2**19
# A busy model has a batch in flight for so many cores, and at least two, so that one runs while Python makes the next.
_CORES_PER_BATCH, _MOST_BATCHES = 4, 16
# Microkernels serve every network, so they stay loaded: for each set, its code and the table of its functions.
_loaded_tiles: dict[Microkernels, tuple[Library, View]] = {}


class CpuBackend(Backend):
    name = "cpu"
    compiles = branches = True

    def __init__(self, settings: Settings, target: Target | None = None, memory: Memory | None = None) -> None:
        super().__init__(settings)
        chosen = target or host()
        assert chosen is not None
        self._is_reduced = settings.precision == "bf16" and chosen.multiplies_bfloat16 and not chosen.has_slow_bfloat16
        self._target = replace(chosen, rounds_to_bfloat16=self._is_reduced)
        self._has_told = settings.precision == "fp32" or self._is_reduced
        self._cache, self._memory, self._weights = KernelCache(settings.cache_dir), memory or Memory(), Weights()
        threads = min(settings.threads or usable_cores(), usable_cores())
        self.concurrency = 1 if threads == 1 else min(max(2, threads // _CORES_PER_BATCH), _MOST_BATCHES)
        # The kernels of this network's plans, by name.
        self._loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()

    @staticmethod
    def survey() -> tuple[bool, str]:
        if (target := host()) is None:
            return False, f"it needs x86-64 with SSE4.1, or aarch64, and this is {os.uname().machine}"
        cores = usable_cores()
        return True, f"{target.cpu} with {target.name}, {cores} core{'s' * (cores > 1)}"

    @property
    def fingerprint(self) -> str:
        return toolchain(self._target)

    def refusal(self, node: ir.Node) -> str | None:
        values = (value for value in (*node.inputs, *node.outputs) if value is not None)
        if not self._target.has_half and any(str(fact(value).dtype) == "float16" for value in values):
            return "this processor cannot convert float16"
        return lowering.refusal(node)

    def compile(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], progress: Progress) -> Stage:
        with building(self._cache) as build:
            with self._weights.packing():
                program = lowering.lower(nodes, outputs, self._operand_type, WORD.itemsize, self._weights.get)
                # Writing the kernels counts as the first half, and waiting for LLVM as the second.
                total = 2 * len(program.launches)
                compiled, kernels = self._write(program, build, lambda done: progress("compiling", done, total))
                the_pool(self._cache)
                build.finish(lambda done, count: progress("compiling", total * (count + done) // (2 * count), total))
            compiled.objects = {name: code_of(each) for name, each in kernels.items()}
            stage = self._stage_of(compiled, build)
        progress("compiling", total, total)
        return stage

    def _write(
        self, program: Program, build: Build, progress: Callable[[int], None]
    ) -> tuple[Compiled, dict[str, Compilation]]:
        """All of a stage but its objects, which are left to `build`."""

        @functools.cache
        def table(tiles: Microkernels) -> Address:
            self._require_tiles(tiles, build)
            return Address(View.of(np.zeros(len(tiles.names()), np.int64), tiles).buffer)

        compiled, kernels = Compiled(replace(program, launches=[])), {}
        target = self._target.narrowed() if self._target.throttles and _is_slight(program) else self._target
        rows: list[list[Argument | Check]] = []
        first_steps, with_zeros = [], rectified(program.launches)
        for done, launch in enumerate(program.launches):
            progress(done)
            *preparing, last = self._kernels(launch, target, table, with_zeros)
            last.cost = launch.cost
            if isinstance(launch, Jump) and launch.target <= done:
                last.row += kept_through([*rows, last.row], launch.target)
                compiled.has_loops = True
            rows.append([argument for kernel in (*preparing, last) for argument in kernel.row])
            first_steps.append(len(compiled.calls))
            for kernel in (*preparing, last):
                name = f"{ENTRY}_{hashlib.sha256(kernel.source.encode()).hexdigest()[:32]}"
                if name not in kernels:
                    named = functools.partial(kernel.source.replace, f"@{ENTRY}(", f"@{name}(")
                    kernels[name] = build.add(name, named, target)
                compiled.steps.append(Step(self.name, launch.layers, kernel.name))
                compiled.calls.append(CompiledStep(name, [_portable(each) for each in kernel.row], kernel.cost))
        first_steps.append(len(compiled.calls))
        for launch, step in zip(program.launches, first_steps, strict=False):
            if isinstance(launch, Jump):
                row = compiled.calls[step].row
                row[row.index(TARGET)] = first_steps[launch.target]
        places = overwritten(program, rows)
        for call in compiled.calls:
            call.row[:] = [_moved(each, places) for each in call.row]
        buffers = {each.buffer for call in compiled.calls for each in call.row if isinstance(each, Address)}
        compiled.packed = [each for each in buffers if each.key and self._weights.find(each.key) is each.constant]
        return compiled, kernels

    def restore(self, compiled: Compiled) -> Stage:
        """Load what a stored plan holds."""
        for buffer in compiled.packed:
            assert buffer.constant is not None
            buffer.constant = adopt(buffer.key, buffer.constant)
        with building(self._cache) as build:
            return self._stage_of(compiled, build)

    def _stage_of(self, compiled: Compiled, build: Build) -> Stage:
        if not self._has_told:
            self._has_told = True
            _log.warning(
                "This processor has no fast %s products, so layers on it stay in fp32", self.settings.precision
            )
        loaded = {name: library for name in compiled.objects if (library := self._loaded.get(name))}
        if missing := [name for name in compiled.objects if name not in loaded]:
            loaded |= dict.fromkeys(missing, self._load([compiled.objects[name] for name in missing]))
            self._loaded.update(loaded)
        used = {each for call in compiled.calls for each in call.row if isinstance(each, Microkernels)}
        tables = {tiles: self._tile_table(tiles, build) for tiles in used}
        rows = [
            [tables[each] if isinstance(each, Microkernels) else each for each in call.row] for call in compiled.calls
        ]
        pool = the_pool(self._cache)
        threads = min(self.settings.threads or pool.size, pool.size)
        entries = {name: library.address(name) for name, library in loaded.items()}
        resources = Resources(pool, self._memory, threads, self.settings.max_request_bytes, set(loaded.values()))
        return CpuStage(compiled, rows, entries, resources, self.restore)

    def _load(self, objects: list[bytes]) -> Library:
        return Library(objects, self._target)

    def _kernels(
        self,
        launch: Launch | Sweep | Jump,
        target: Target,
        table: Callable[[Microkernels], Address],
        with_zeros: set[Buffer],
    ) -> Iterator[Kernel]:
        if isinstance(launch, Jump):
            yield jump_kernel(launch, target)
        elif isinstance(launch, Sweep) and launch.ranking:
            yield sorting_kernel(launch.name, launch.ranking, target)
        elif isinstance(launch, Sweep) and any(has_tiles(store, target) for store in launch.stores):
            yield recurrent_kernel(launch, target, self._weights, table)
        elif isinstance(launch, Sweep):
            yield sweep_kernel(launch, target)
        elif isinstance(launch.core, Product):
            yield from product_kernels(launch, target, self._weights, table, launch.core.a.buffer in with_zeros)
        elif isinstance(launch.core, Attention):
            yield attention_kernel(launch, target, table)
        elif isinstance(launch.core, Descent):
            yield descent_kernel(launch, launch.core, target)
        else:
            yield transposing_kernel(launch, target) or depthwise_kernel(launch, target) or loop_kernel(launch, target)

    def _operand_type(self, dtype: np.dtype) -> np.dtype:
        return BFLOAT16 if self._is_reduced and dtype == FLOAT32 else working_type(dtype)

    def _require_tiles(self, tiles: Microkernels, build: Build) -> Compilation | None:
        """None if they are loaded. Writing their source takes longer than all else in a small load, so it waits."""
        return None if tiles in _loaded_tiles else build.add(f"{release_digest()} {tiles}", tiles.source, self._target)

    def _tile_table(self, tiles: Microkernels, build: Build) -> Address:
        if compilation := self._require_tiles(tiles, build):
            build.finish()
            library = self._load([code_of(compilation)])
            entries = [library.address(name) for name in tiles.names()]
            _loaded_tiles.setdefault(tiles, (library, View.of(np.array(entries, np.int64), tiles)))
        return Address(_loaded_tiles[tiles][1].buffer)


def _is_slight(program: Program) -> bool:
    """Whether wide vectors would gain it next to nothing at any size: it is small and fixed, or it only moves data."""
    launches = [launch for launch in program.launches if isinstance(launch, Launch)]
    if len(launches) < len(program.launches):
        return False
    work = sum(each for launch in launches for each in launch.cost)
    is_small = isinstance(work, int) and work <= _SLIGHT_WORK
    return is_small or all(isinstance(launch.term, Load) and not launch.term.parts for launch in launches)


def _moved(
    argument: Argument | Check | Microkernels, places: Mapping[Buffer, Buffer]
) -> Argument | Check | Microkernels:
    if isinstance(argument, Address) and argument.buffer in places:
        return Address(places[argument.buffer], argument.offset)
    return argument


def _portable(argument: Argument | Check) -> Argument | Check | Microkernels:
    """The argument without what belongs to this process, or to the kernel's making."""
    if isinstance(argument, Address) and isinstance(argument.buffer.key, Microkernels):
        return argument.buffer.key
    if isinstance(argument, Check):
        return Check(Constant(True, BOOL), argument.layer, argument.message, kind=argument.kind)
    return argument
