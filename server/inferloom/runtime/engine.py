"""A loaded network: checks requests against the user's graph, and runs them through its plans."""

import contextlib
import copy
import fnmatch
import hashlib
import logging
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import Backend, Frame, Progress, Step
from inferloom.backends.resident import on_host
from inferloom.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnsupportedError
from inferloom.graph.layers import name_everything
from inferloom.graph.limits import check_size
from inferloom.graph.reader import Source, UserModel, read
from inferloom.runtime.collector import fewer_collections
from inferloom.runtime.layer_plans import LayerPlans
from inferloom.runtime.loaders import replace_weights
from inferloom.runtime.options import LAST_RESORT, Options
from inferloom.runtime.placement import Preferences, RefusedError, Wish
from inferloom.runtime.plan import Plan, unreported
from inferloom.runtime.plans import Plans
from inferloom.runtime.prototypes import unfit_prototypes
from inferloom.runtime.requests import Request
from inferloom.runtime.shape_guard import UncoveredError
from inferloom.runtime.shortcuts import Shortcuts
from inferloom.runtime.signature import Signature
from inferloom.runtime.view import ModelView
from inferloom_client.descriptors import Description, MemoryPlacement, TensorDescriptor
from inferloom_client.steps import Fusion

_log = logging.getLogger(__name__)


class Engine:
    """Thread-safe. The text of its errors starts with `name`. Its code and weights go with the last reference to it."""

    _is_derived = False

    def __init__(
        self, source: Source, options: Options, name: str | None = None, progress: Progress | None = None
    ) -> None:
        report = progress or unreported
        self.name, self.options = name or "", options
        self._prefix = f"{name}: " if name else ""
        with self.naming_errors(), fewer_collections():
            user = read(source, options.cache_folder, lambda done, total: report("reading", done, total), self._prepare)
            self.model = user.model
            self.signature = Signature(self.model, options.profiles)
            try:
                self._plan_on(options.create_backends(), user, report)
            except RefusedError as refusal:
                self._plan_on([*self.preferences, options.last_resort(refusal)], user, report)
                _log.warning("%sThe %s back end is added, since without it %s", self._prefix, LAST_RESORT, refusal)
        self._plan, self._description = self.plans.main, self._placed(self.plans.description)
        self.shortcuts = Shortcuts(self.plans, self.signature)
        self.layer_plans = LayerPlans(self.plans.building)
        # The view must not hold the engine, or the last reference to it would not free it.
        self.view = ModelView(self.model, self.name, [backend.name for backend in self.preferences], self.placed().copy)

    def derive(self, extend: Callable[[ir.Graph], None], progress: Progress) -> "Engine":
        """An engine for this network as `extend` changes it, with the same packed weights. Either runs its requests.

        The pickle of `extend` tells its stored plan from others.
        """
        other, model = copy.copy(self), self.model.clone()
        extend(model.graph)
        name_everything(model.graph)
        change = hashlib.sha256(pickle.dumps(extend)).hexdigest()
        with self.naming_errors(), fewer_collections():
            other.model, other.signature = model, Signature(model, self.options.profiles)
            other.plans = self.plans.derive(model, change, other.signature, self.options, progress)
        other._plan, other._description = other.plans.main, other._placed(other.plans.description)
        other.shortcuts, other._is_derived = Shortcuts(other.plans, other.signature), True
        return other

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
        ours, theirs = ((each.plans.key, each._description, each.options.profiles) for each in (self, other))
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
        return self.plans.weight_bytes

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

    def request(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None, carried: Collection[str] = ()
    ) -> Request:
        """Check `feeds`, converting nothing. `outputs` and those `carried` for a `State` may be inner tensors."""
        key, outputs = self.plans.key, outputs or self.signature.outputs
        try:
            if (form := self.signature.check_inputs(feeds)).untied:
                key = key._replace(untied=form.untied)
            if (carried or outputs != key.outputs) and not (wanted := {*outputs, *carried}) <= set(key.outputs):
                self.signature.check_outputs([*outputs, *carried])
                key = key._replace(outputs=tuple(sorted(wanted)))
        except Error as error:
            raise self._named(error) from None
        if self.signature.optional and (supplied := self.signature.optional.intersection(feeds)):
            key = key._replace(supplied=supplied)
        request = Request(feeds, form, outputs, carried, key)
        if (plan := self.plans.find(key, feeds)) is not self._plan or self._is_derived:
            request.engine, request.plan = self, plan
        return request

    def prepare(self, request: Request) -> None:
        """Build the variant that a request needs, which `run` would otherwise do while the others wait."""
        with self.naming_errors():
            request.plan = self.plans.get(request.key, request.feeds)

    def run(self, requests: Sequence[Request]) -> None:
        """Run the requests as one batch, or as one for each plan that they need."""
        if not self.plans.has_routes and not any(request.engine for request in requests):
            return self._run(self._plan, requests) if requests else None
        groups: defaultdict[tuple[Engine, Plan], list[Request]] = defaultdict(list)
        for request in requests:
            engine = request.engine or self
            try:
                if request.plan is None and (request.engine or self.plans.has_routes):
                    engine.prepare(request)
                groups[engine, request.plan or self._plan].append(request)
            except Error as error:
                request.error = error
        for (engine, plan), group in groups.items():
            engine._run(plan, group)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise self._named(error) from None
        except MemoryError as error:
            raise self._named(ResourceExhaustedError(f"out of memory: {error}")) from None

    def _plan_on(self, backends: Sequence[Backend], user: UserModel, progress: Progress) -> None:
        self.preferences = _preferences(self.model, backends, self.options)
        self.preferences.unfit = self.unfit_prototypes()
        self.plans = Plans(user, self.signature, self.preferences, self.options, progress)

    def _prepare(self, model: ir.Model) -> None:
        """Before its weights are copied."""
        check_size(model, self.options.max_layers, self.options.max_nesting)
        if self.options.weights is not None:
            replace_weights(model, self.name, self.options.weights)

    def _run(self, plan: Plan, requests: Sequence[Request]) -> None:
        frames = [Frame({**request.feeds}, request.cancellation, request.carried, request.form) for request in requests]
        frames[0].timings = requests[0].timings
        plan.run(frames)
        uncovered = []
        for request, frame in zip(requests, frames, strict=True):
            if frame.error is None:
                self._collect(request, frame, plan)
            elif isinstance(frame.error, UncoveredError):
                request.key, request.engine, request.plan = request.key._replace(placement=None), self, None
                uncovered.append(request)
            else:
                conflicts = self.signature.conflicts(request.feeds).values() if request.key.untied else ()
                request.error = self._named(frame.error, *conflicts)
        if uncovered:
            self.run(uncovered)

    def _collect(self, request: Request, frame: Frame, plan: Plan) -> None:
        results = {}
        try:
            for name in request.outputs:
                array = frame.tensors[name]
                if type(array) is not np.ndarray and not isinstance(array := on_host(array), np.ndarray):
                    raise UnsupportedError(f"output {name!r} is not a tensor")
                is_own = name in plan.fresh_outputs and name not in request.carried
                results[name] = array if is_own else array.copy(order="C")
        except Error as error:
            request.error = self._named(error)
        except (MemoryError, ValueError) as error:
            request.error = self._named(ResourceExhaustedError(f"output {name!r} is too large: {error}"))
        else:
            request.results = results
            for name in request.carried:
                request.state[name] = frame.tensors[name]

    def _placed(self, description: Description) -> Description:
        def placed(tensor: TensorDescriptor) -> TensorDescriptor:
            is_on_gpu = tensor.tensor_name in self.plans.main.gpu_tensors
            return replace(tensor, mem_placement=MemoryPlacement.GPU) if is_on_gpu else tensor

        return replace(
            description, inputs=[*map(placed, description.inputs)], outputs=[*map(placed, description.outputs)]
        )

    def _named(self, error: Error, *remarks: str) -> Error:
        return type(error)("; ".join([f"{self._prefix}{error}", *remarks]))


def _preferences(model: ir.Model, backends: Sequence[Backend], options: Options) -> Preferences:
    preferences = Preferences(backends, options.disabled_rules)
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
