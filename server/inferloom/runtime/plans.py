"""The plans of one network: the main one, which is built at load, and variants that are built on demand."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from inferloom.backends.base import Progress
from inferloom.backends.resident import on_host
from inferloom.errors import Error, UnsupportedError
from inferloom.graph.identity import Identity
from inferloom.graph.layers import subgraphs
from inferloom.graph.reader import UserModel
from inferloom.passes.extend import depends_on_plugins
from inferloom.passes.selectors import find_selection
from inferloom.passes.specialise import specialise
from inferloom.runtime.collector import fewer_collections
from inferloom.runtime.options import Options
from inferloom.runtime.placement import Preferences
from inferloom.runtime.plan import Plan, unreported
from inferloom.runtime.requests import PlanKey
from inferloom.runtime.routes import Route
from inferloom.runtime.signature import Signature
from inferloom.runtime.stored_plans import StoredPlan
from inferloom_client.descriptors import Description

_MOST_VARIANTS, _MOST_ROUTES, _REMEMBERED_FORMS = 8, 8, 1024
# A smaller network is built about as fast as it is read.
_FEWEST_STORED_LAYERS = 16

_Built = TypeVar("_Built")


class _Routed(NamedTuple):
    key: PlanKey
    # None for the requests that no route has room for.
    route: Route | None
    # None if the plan of its key, which keeps the Ifs, is to take it.
    plan: Plan | None


class Plans:
    """Thread-safe. A variant is for another key, or for one route through the Ifs that requests decide.

    Routes are never dropped, so a request always gets the same plan. Those that find no room keep their Ifs.
    `origin` gives the plans of the model that this one is a changed copy of, and a text that tells the change apart.
    """

    def __init__(
        self,
        user: UserModel,
        signature: Signature,
        preferences: Preferences,
        options: Options,
        progress: Progress,
        origin: "tuple[Plans, str] | None" = None,
    ) -> None:
        self._user, self._preferences = user, preferences
        self._variants: OrderedDict[PlanKey, Plan] = OrderedDict()
        self._routes: list[_Routed] = []
        self._routed: dict[Hashable, _Routed] = {}
        self._derived: list[Plan] = []
        self._finding = threading.Lock()
        # Held while a plan is built. Nothing that already has its plan waits for it.
        self.building = threading.Lock()
        compiles = any(backend.compiles for backend in preferences)
        placement = tuple(backend.name for backend in preferences) if compiles else None
        self.key = PlanKey(signature.outputs, frozenset(), options.precision, placement)
        self.selection = find_selection(user.model.graph)
        self.has_routes = compiles and bool(self.selection.layers)

        self._stored = origin[0]._storage_beside(origin[1]) if origin else self._storage(options)
        self.main, self.description = self._kept(self._stored, lambda: self._build_main(signature, progress))

    @property
    def weight_bytes(self) -> int:
        routed = [each.plan for each in self._routes if each.plan]
        plans = [self.main, *self._derived, *list(self._variants.values()), *routed]
        return sum({Identity(array).layout: array.nbytes for plan in plans for array in plan.weights}.values())

    def derive(
        self, model: ir.Model, change: str, signature: Signature, options: Options, progress: Progress
    ) -> "Plans":
        """Those of a changed copy of the model."""
        user = UserModel(model, self._user.snapshot)
        with self.building:
            other = Plans(user, signature, self._preferences, options, progress, (self, change))
        other.building = self.building
        self._derived.append(other.main)
        return other

    def form_of(self, feeds: Mapping[str, Any]) -> tuple[Hashable, ...]:
        """All of some inputs that the choice of a plan, and its sizes at the start, depend on."""
        form: list[Hashable] = [(name, array.dtype, array.shape) for name, array in feeds.items()]
        for name in self.selection.selectors:
            form.append(name in feeds and on_host(feeds[name]).tobytes())
        return tuple(form)

    def find(self, key: PlanKey, feeds: Mapping[str, Any]) -> Plan | None:
        """None if it is still to be built."""
        if key is self.key and not self.has_routes:
            return self.main
        if self._is_routed(key) and ((routed := self._find_route(key, feeds)) is None or routed.plan):
            return routed.plan if routed else None
        if key == self.key:
            return self.main
        with self._finding:
            if key in self._variants:
                self._variants.move_to_end(key)
            return self._variants.get(key)

    def get(self, key: PlanKey, feeds: Mapping[str, Any]) -> Plan:
        if plan := self.find(key, feeds):
            return plan
        with self.building:
            if self._is_routed(key) and self._find_route(key, feeds) is None:
                self._add_route(key, feeds)
            if plan := self.find(key, feeds):
                return plan
            plan = self._build(key, unreported)
            with self._finding:
                self._variants[key] = plan
                if len(self._variants) > _MOST_VARIANTS:
                    self._variants.popitem(last=False)
            return plan

    def _is_routed(self, key: PlanKey) -> bool:
        return self.has_routes and (key == self.key or key == self.key._replace(untied=key.untied))

    def _find_route(self, key: PlanKey, feeds: Mapping[str, Any]) -> _Routed | None:
        if found := self._routed.get(form := self.form_of(feeds)):
            return found
        # Untied names have room of their own, or wrong requests could use up that of the usual ones.
        routes = [each for each in self._routes[:] if bool(each.key.untied) == bool(key.untied)]
        found = next(
            (each for each in routes if each.key == key and each.route and each.route.is_taken_by(feeds)), None
        )
        if found := found or (_Routed(key, None, None) if len(routes) >= _MOST_ROUTES else None):
            if len(self._routed) >= _REMEMBERED_FORMS:
                self._routed.clear()
            self._routed[form] = found
        return found

    def _add_route(self, key: PlanKey, feeds: Mapping[str, Any]) -> None:
        """If its branches cannot be built alone, the plan with Ifs takes it, and tells each request what is wrong."""
        graph = specialise(self._user.model, key.outputs, (), key.untied)
        route = Route(graph, self._preferences, self.selection, feeds)
        try:
            plan = self._build(key, unreported, feeds) if route.decides_any else None
        except Error:
            plan = None
        self._routes.append(_Routed(key, route, plan))

    def _storage(self, options: Options) -> StoredPlan | None:
        user, fingerprints = self._user, [backend.fingerprint for backend in self._preferences]
        # Nothing tells whether a plugin has changed since a plan was stored.
        may_store = len(user.model.graph) >= _FEWEST_STORED_LAYERS and not depends_on_plugins(user.model)
        if not (user.snapshot.digest and None not in fingerprints and may_store):
            return None
        limits = (options.request_bytes, options.max_loop_iterations)
        choices = (options.precision, limits, options.hints, options.pins, options.disabled_rules)
        recipe = ascii((user.snapshot.digest, fingerprints, choices))
        return StoredPlan(options.cache_folder, recipe, user.snapshot.arrays, self._preferences)

    def _storage_beside(self, change: str) -> StoredPlan | None:
        return self._stored.derived(change) if self._stored else None

    def _kept(self, stored: StoredPlan | None, build: Callable[[], _Built]) -> _Built:
        built = stored.get(build) if stored else build()
        self._user.snapshot.release_pages()
        return built

    def adapted(
        self, outputs: Sequence[str], change: str, adapt: Callable[[ir.Graph], Callable[[], _Built]], progress: Progress
    ) -> tuple[Plan, _Built]:
        """A plan of the graph as `adapt` changes it, with the same packed weights. Its caller runs it.

        `adapt` gives a function that is asked, once the plan is built, for what the caller needs to know of it.
        """
        if self.key.placement is None:
            raise UnsupportedError("no back end in use compiles")

        def build() -> tuple[Plan, _Built]:
            findings = adapt(graph := specialise(self._user.model, outputs, ()))
            return Plan(graph, self._preferences, True, progress), findings()

        with self.building, fewer_collections():
            built = self._kept(self._storage_beside(ascii((outputs, change))), build)
            self._derived.append(built[0])
        return built

    def _build_main(self, signature: Signature, progress: Progress) -> tuple[Plan, Description]:
        """Inferring shapes is slow, so the description has the plan's, if they hold for every request."""
        plan = self._build(self.key, progress)
        is_plain = all(backend.fingerprint or backend.compiles for backend in self._preferences)
        has_subgraphs = any(True for node in self._user.model.graph for _ in subgraphs(node))
        may_reuse = is_plain and self.key.placement is not None and not (has_subgraphs or self._user.model.functions)
        return plan, signature.describe({}, {}, plan.output_facts if may_reuse else None)

    def _build(self, key: PlanKey, progress: Progress, example: Mapping[str, Any] | None = None) -> Plan:
        graph, optimise = specialise(self._user.model, key.outputs, key.supplied, key.untied), key.placement is not None
        backends = self._preferences if optimise else self._preferences.plain()
        plan = Plan(graph, backends, optimise, progress, self.selection, example)
        self._user.snapshot.release_pages()
        return plan
