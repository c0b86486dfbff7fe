"""A loaded network: the user's graph, the plans built from it, and the running of requests."""

import contextlib
import fnmatch
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Cancellation, Frame, Progress, Shortcut, Step
from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from inferloom.graph.limits import check_size
from inferloom.graph.reader import Source, read
from inferloom.passes.extend import depends_on_plugins
from inferloom.passes.specialise import Slot, specialise
from inferloom.runtime.checkpoint import UncoveredError
from inferloom.runtime.layer_plans import LayerPlans
from inferloom.runtime.loaders import replace_weights
from inferloom.runtime.options import Options
from inferloom.runtime.placement import Preferences, Wish
from inferloom.runtime.plan import Plan, unreported
from inferloom.runtime.prototypes import unfit_prototypes
from inferloom.runtime.signature import Signature
from inferloom.runtime.stored_plans import StoredPlan
from inferloom.runtime.view import ModelView
from inferloom_client.descriptors import Description, MemoryPlacement, TensorDescriptor
from inferloom_client.steps import Fusion, Timing

_MOST_VARIANTS, _MOST_SHORTCUTS = 8, 256
# A smaller network is built about as fast as it is read.
_FEWEST_STORED_LAYERS = 16
_MOST_PROFILED_RUNS = 1000


class PlanKey(NamedTuple):
    """Everything that one plan of a network is built for."""

    outputs: tuple[str, ...]
    # Optional inputs and weights that arrive with the request.
    supplied: frozenset[str | Slot]
    precision: str
    # Back ends in order of preference. None is the unoptimised plan, which runs the user's layers one by one.
    placement: tuple[str, ...] | None


class Request:
    """Checked inputs. `Engine.run` sets either `results` or `error`.

    A request for the main plan holds nothing of its engine, and any engine that `is_like` that one can run it.
    """

    __slots__ = ("cancellation", "engine", "error", "feeds", "key", "outputs", "plan", "results", "timings")

    def __init__(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str], key: PlanKey) -> None:
        self.feeds, self.outputs, self.key = feeds, outputs, key
        self.cancellation = Cancellation()
        # The engine whose variant it needs, and that plan once it is built. Held here, no other variant evicts it.
        self.engine: Engine | None = None
        self.plan: Plan | None = None
        self.results: dict[str, np.ndarray] = {}
        self.error: Error | None = None
        self.timings: list[Timing] | None = None

    def cancel(self) -> None:
        """From any thread. A running request is dropped before its next step."""
        self.cancellation.cancel()


class Engine:
    """Thread-safe. The text of its errors starts with `name`. Its code and weights go with the last reference to it."""

    def __init__(
        self, source: Source, options: Options, name: str | None = None, progress: Progress | None = None
    ) -> None:
        report = progress or unreported
        self.name, self.options = name or "", options
        self._prefix = f"{name}: " if name else ""
        self._variants: OrderedDict[PlanKey, Plan] = OrderedDict()
        self._shortcuts: dict[Hashable, Shortcut | None] = {}
        self._finding = threading.Lock()
        # Held while a plan is built. Nothing that already has its plan waits for it.
        self.building = threading.Lock()
        self.layer_plans = LayerPlans(self.building)
        with self.naming_errors():
            self._user = read(
                source, options.cache_folder, lambda done, total: report("reading", done, total), self._prepare
            )
            self.model = self._user.model
            self.signature = Signature(self.model, options.profiles)
            self.preferences = _preferences(self.model, options)
            self.preferences.unfit = self.unfit_prototypes()
            compiles = any(backend.compiles for backend in self.preferences)
            placement = tuple(backend.name for backend in self.preferences) if compiles else None
            self._key = PlanKey(self.output_names, frozenset(), options.precision, placement)
            self._plan, description = self._main_plan(report)
            self._description = self._placed(description)
        # The view must not hold the engine, or the last reference to it would not free it.
        self.view = ModelView(self.model, self.name, [backend.name for backend in self.preferences], self.placed().copy)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.signature.outputs

    @property
    def steps(self) -> list[Step]:
        return list(self._plan.steps)

    @property
    def fusions(self) -> list[Fusion]:
        return list(self._plan.fusions)

    def is_like(self, other: "Engine") -> bool:
        """Whether the two accept the same requests, and describe their answers alike."""
        ours, theirs = ((each._key, each._description, each.options.profiles) for each in (self, other))
        return ours == theirs

    def unfit_prototypes(self) -> dict[str, str]:
        """Those whose validators refuse this network, each with the reason."""
        names = [backend.name for backend in self.preferences]
        return unfit_prototypes(self.name, self.model, names, self.options.precision)

    def placed(self) -> dict[str, str]:
        """The back end of each layer that is part of a step."""
        return {name: step.backend for step in reversed(self._plan.steps) for name in step.layers}

    @property
    def concurrency(self) -> int:
        """How many batches are worth running at once."""
        used = {step.backend for step in self._plan.steps}
        return max((backend.concurrency for backend in self.preferences if backend.name in used), default=1)

    @property
    def memory_bytes(self) -> int:
        """The weights that its plans read."""
        plans = [self._plan, *list(self._variants.values())]
        return sum({id(array): array.nbytes for plan in plans for array in plan.weights}.values())

    def describe(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        formats: Mapping[str, str] | None = None,
        profile: str | None = None,
    ) -> Description:
        if profile is not None:
            with self.naming_errors():
                shapes = {**self.signature.profile_shapes(profile), **(shapes or {})}
        if not shapes and not formats:
            return Description(list(self._description.inputs), list(self._description.outputs))
        with self.naming_errors():
            return self._placed(self.signature.describe(shapes or {}, formats or {}))

    def request(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None) -> Request:
        """Check `feeds`, converting nothing. `outputs` may name inner tensors."""
        key = self._key
        try:
            self.signature.check_inputs(feeds)
            if outputs and not set(outputs) <= set(key.outputs):
                self.signature.check_outputs(outputs)
                key = key._replace(outputs=tuple(sorted(set(outputs))))
        except Error as error:
            raise self._named(error) from None
        if supplied := self.signature.optional.intersection(feeds):
            key = key._replace(supplied=supplied)
        request = Request(feeds, outputs or self.output_names, key)
        if key != self._key:
            request.engine, request.plan = self, self._find(key)
        return request

    def shortcut(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None) -> Shortcut | None:
        """For requests of these shapes, if the shapes show that they take next to no time."""
        form = (*[(name, array.dtype, array.shape) for name, array in feeds.items()], *(outputs or ()))
        try:
            shortcut = self._shortcuts[form]
        except KeyError:
            shortcut = None if self.request(feeds, outputs).engine else self._plan.shortcut(feeds)
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[form] = shortcut
        return shortcut

    def run_if_brief(
        self, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
    ) -> dict[str, np.ndarray] | None:
        """The results, by a shortcut. None if there is none, or if it is in use or fails."""
        if (shortcut := self.shortcut(feeds, outputs)) is None or not shortcut.turn.acquire(blocking=False):
            return None
        try:
            for name, place in shortcut.inputs.items():
                place[...] = feeds[name]
            if not shortcut.run():
                return None
            return {name: shortcut.outputs[name].copy() for name in outputs or self._key.outputs}
        finally:
            shortcut.turn.release()

    def prepare(self, request: Request) -> None:
        """Build the variant that a request needs, which `run` would otherwise do while the others wait."""
        request.plan = self._variant(request.key)

    def run(self, requests: Sequence[Request]) -> None:
        """Run the requests as one batch, or as one for each plan that they need."""
        groups: dict[tuple[Engine, PlanKey], list[Request]] = {}
        for request in requests:
            groups.setdefault((request.engine or self, request.key), []).append(request)
        for (engine, key), group in groups.items():
            engine._run(key, group)

    def profile(
        self, feeds: Mapping[str, np.ndarray], runs: int, cancellation: Cancellation | None = None
    ) -> list[Timing]:
        """The median time of each step over `runs` runs, after one that is not counted."""
        if not 0 < runs <= _MOST_PROFILED_RUNS:
            raise self._named(InvalidArgumentError(f"runs is {runs}; expected 1 to {_MOST_PROFILED_RUNS}"))
        rounds = []
        for _ in range(runs + 1):
            request = self.request(feeds)
            request.timings, request.cancellation = [], cancellation or request.cancellation
            self.run([request])
            if request.error:
                raise request.error
            rounds.append(request.timings)
        return [sorted(same, key=lambda each: each.seconds)[runs // 2] for same in zip(*rounds[1:], strict=False)]

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise self._named(error) from None
        except MemoryError as error:
            raise self._named(ResourceExhaustedError(f"out of memory: {error}")) from None

    def _prepare(self, model: ir.Model) -> None:
        """Before its weights are copied."""
        check_size(model, self.options.max_layers, self.options.max_nesting)
        if self.options.weights is not None:
            replace_weights(model, self.name, self.options.weights)

    def _run(self, key: PlanKey, requests: list[Request]) -> None:
        try:
            plan = (key == requests[0].key and requests[0].plan) or self._variant(key)
        except Error as error:
            for request in requests:
                request.error = error
            return
        frames = [Frame(dict(request.feeds), request.cancellation) for request in requests]
        frames[0].timings = requests[0].timings
        plan.run(frames)
        uncovered = []
        for request, frame in zip(requests, frames, strict=True):
            if isinstance(frame.error, UncoveredError):
                uncovered.append(request)
            elif frame.error:
                request.error = self._named(frame.error)
            else:
                self._collect(request, frame, plan)
        if uncovered:
            self._run(key._replace(placement=None), uncovered)

    def _collect(self, request: Request, frame: Frame, plan: Plan) -> None:
        results = {}
        for name in request.outputs:
            array = frame.tensors[name]
            if not isinstance(array, np.ndarray):
                request.error = self._named(UnsupportedError(f"output {name!r} is not a tensor"))
                return
            try:
                results[name] = array if name in plan.fresh_outputs else array.copy(order="C")
            except (MemoryError, ValueError) as error:
                request.error = self._named(ResourceExhaustedError(f"output {name!r} is too large: {error}"))
                return
        request.results = results

    def _find(self, key: PlanKey) -> Plan | None:
        if key == self._key:
            return self._plan
        with self._finding:
            if key in self._variants:
                self._variants.move_to_end(key)
            return self._variants.get(key)

    def _variant(self, key: PlanKey) -> Plan:
        if plan := self._find(key):
            return plan
        with self.building, self.naming_errors():
            plan = self._find(key) or self._build(key, unreported)
            with self._finding:
                self._variants[key] = plan
                if len(self._variants) > _MOST_VARIANTS:
                    self._variants.popitem(last=False)
            return plan

    def _main_plan(self, progress: Progress) -> tuple[Plan, Description]:
        options, stored = self.options, None
        fingerprints = [backend.fingerprint for backend in self.preferences]
        # Nothing tells whether a plugin has changed since a plan was stored.
        may_store = len(self.model.graph) >= _FEWEST_STORED_LAYERS and not depends_on_plugins(self.model)
        if self._user.digest and None not in fingerprints and may_store:
            choices = (options.precision, options.request_bytes, options.hints, options.pins, options.disabled_rules)
            recipe = ascii((self._user.digest, fingerprints, choices))
            stored = StoredPlan(options.cache_folder, recipe, self._user.snapshot.arrays, self.preferences)
        found: tuple[Plan, Description] | None = stored.read() if stored else None
        if found is None:
            found = self._build(self._key, progress), self.signature.describe({}, {})
            if stored:
                stored.write(found)
            self._user.snapshot.release_pages()
        return found

    def _build(self, key: PlanKey, progress: Progress) -> Plan:
        graph = specialise(self._user.model, key.outputs, key.supplied)
        optimise = key.placement is not None
        plan = Plan(graph, self.preferences if optimise else self.preferences.plain(), optimise, progress)
        self._user.snapshot.release_pages()
        return plan

    def _placed(self, description: Description) -> Description:
        def placed(tensor: TensorDescriptor) -> TensorDescriptor:
            is_on_gpu = tensor.tensor_name in self._plan.gpu_tensors
            return replace(tensor, mem_placement=MemoryPlacement.GPU) if is_on_gpu else tensor

        return replace(
            description, inputs=[*map(placed, description.inputs)], outputs=[*map(placed, description.outputs)]
        )

    def _named(self, error: Error) -> Error:
        return type(error)(f"{self._prefix}{error}")


def _preferences(model: ir.Model, options: Options) -> Preferences:
    preferences = Preferences(options.create_backends(), options.disabled_rules)
    for patterns, is_pin in ((options.hints, False), (options.pins, True)):
        for pattern, backend in patterns.items():
            nodes = [
                node for node in model.graph if node.name == pattern or fnmatch.fnmatchcase(str(node.name), pattern)
            ]
            if not nodes:
                raise InvalidArgumentError(f"no layer matches the {'pin' if is_pin else 'hint'} {pattern!r}")
            for node in nodes:
                preferences.wish(node, Wish(backend, is_pin))
    return preferences
