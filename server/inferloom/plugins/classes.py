"""The registry: lists what is registered, creates it by name, and takes more from plugins."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from inferloom.backends.base import BACKENDS
from inferloom.backends.lowering.base import LOWERINGS
from inferloom.errors import InvalidArgumentError
from inferloom.ops import catalogue
from inferloom.ops.base import OPERATORS
from inferloom.ops.stand_ins import STAND_INS
from inferloom.passes.base import EXTENSIONS, PASSES, RULES
from inferloom.plugins import listing
from inferloom.plugins.backends import Backend, adapt
from inferloom.plugins.creation import one_layer
from inferloom.plugins.importing import Plugin
from inferloom.plugins.kernels import Activation, Kernels
from inferloom.plugins.operators import FLOATS, Definition, Slots, split_name
from inferloom.plugins.rewrites import Match, checked_pass, pattern_rule
from inferloom.plugins.staging import PLUGINS, Staging
from inferloom.runtime.loaders import WEIGHTS_READERS
from inferloom.runtime.network import Network
from inferloom.runtime.prototypes import PROTOTYPES, Prototype
from inferloom_client.operators import OperatorInfo
from inferloom_client.registry import (
    BackendInfo,
    Inputs,
    KernelInfo,
    PluginInfo,
    PrototypeInfo,
    RegistryEntry,
    StandInInfo,
    read_inputs,
)

_Function = Callable[..., Any]


class Registry:
    """A process has one, `inferloom.plugins.registry`. Installed plugins are imported when it is first used.

    Add to it before loading the networks that are to use what is added. A name that is taken is an error.
    """

    def __init__(self) -> None:
        self._staging = Staging(self)

    def import_plugins(self, *plugins: Plugin) -> None:
        """Each is a module, its name, or the path of its file. One that is already loaded is left as it is.

        Either all are registered, or none is and one error says what is wrong with each that failed.
        """
        self._staging.import_plugins(plugins)

    def operators(self) -> list[OperatorInfo]:
        return [self.operator(name) for name in catalogue.operator_names(False)]

    def operator(self, name: str) -> OperatorInfo:
        """By its name or an alias."""
        return catalogue.find_operator(name).describe()

    def kernels(self, backend: str | None = None, format: str | None = None) -> list[KernelInfo]:
        """The operators that a back end has code of its own for, and the formats that the code reads in place."""
        self.import_plugins()
        return listing.kernels(backend, format)

    def activations(self) -> list[RegistryEntry]:
        self.import_plugins()
        return listing.activations()

    def fusing_rules(self) -> list[RegistryEntry]:
        self.import_plugins()
        return listing.entries(RULES)

    def prototypes(self) -> list[PrototypeInfo]:
        self.import_plugins()
        return listing.prototypes()

    def stand_ins(self) -> list[StandInInfo]:
        """Those whose place no operator has taken."""
        self.import_plugins()
        return listing.stand_ins()

    def passes(self) -> list[RegistryEntry]:
        self.import_plugins()
        return listing.entries(PASSES)

    def backends(self) -> list[BackendInfo]:
        self.import_plugins()
        return listing.backends()

    def weights_loaders(self) -> list[RegistryEntry]:
        self.import_plugins()
        return listing.entries(WEIGHTS_READERS)

    def plugins(self) -> list[PluginInfo]:
        self.import_plugins()
        return list(PLUGINS.values())

    def is_compatible(self, prototype: str, network: Network) -> bool:
        """Whether there is such a prototype, and its validator, if it has one, accepts the network."""
        return prototype in PROTOTYPES and prototype not in network._engine.unfit_prototypes()

    def validator(self, prototype: str) -> Callable[[Any], bool | str] | None:
        self.import_plugins()
        listing.check_name(prototype, PROTOTYPES, "prototype")
        return PROTOTYPES[prototype].validator

    def create(self, operator: str, inputs: Inputs, attributes: Mapping[str, Any] | None = None) -> bytes:
        """An ONNX file with one layer of an operator, activation or prototype, which `inferloom.load` takes.

        `inputs` has a (type, shape) for each of the layer's inputs, with -1 for a size that may be anything.
        """
        self.import_plugins()
        try:
            described = read_inputs(inputs)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        return one_layer(operator, described, attributes or {})

    def add_operator(
        self,
        name: str,
        *,
        inputs: Slots,
        shapes: _Function,
        compute: _Function,
        outputs: Slots = ("y",),
        optional_inputs: Slots = (),
        attributes: Mapping[str, Any] | None = None,
        types: Sequence[str] = FLOATS,
        doc: str = "",
    ) -> None:
        """An operator in Python. `compute(call, *arrays)` runs on the reference back end, once for each request.

        `shapes(call, *inputs)` gives the result's shape from a `TensorInfo` of each input. With several `outputs`, both
        give a sequence. `attributes` maps each name to its default or, if it is required, to its type.
        """
        definition = Definition(name, doc, inputs, optional_inputs, outputs, attributes, types, shapes)
        self._staging.add(name, doc, (OPERATORS, definition.operator(_callable(compute))), schema=definition.schema)

    def add_prototype(
        self,
        name: str,
        *,
        inputs: Slots,
        shapes: _Function,
        loops: _Function | Sequence[_Function] = (),
        cuda: str | None = None,
        validator: Callable[[Any], bool | str] | None = None,
        outputs: Slots = ("y",),
        optional_inputs: Slots = (),
        attributes: Mapping[str, Any] | None = None,
        types: Sequence[str] = FLOATS,
        doc: str = "",
    ) -> None:
        """An operator made from kernel source. The other arguments are those of `add_operator`.

        `loops(call, loop, *operands)` gives one element of the result, for every back end; with several outputs there
        is one for each. `cuda` is CUDA C, which a GPU runs in their place. `validator(network)` gives True if the
        prototype can run in that network, and otherwise False or the reason.
        """
        definition = Definition(name, doc, inputs, optional_inputs, outputs, attributes, types, shapes)
        listed = [_callable(each) for each in (loops if isinstance(loops, Sequence) else [loops])]
        if len(listed) != len(definition.schema.outputs) and (listed or not cuda):
            raise InvalidArgumentError(f"{name} needs `loops` for each of its outputs, or `cuda`, or both")
        if not isinstance(cuda, str | None):
            raise InvalidArgumentError(f"{name}: `cuda` is the text of the source, not a {type(cuda).__name__}")
        kernels = Kernels(definition, listed, cuda)
        self._staging.add(
            name,
            doc,
            (OPERATORS, definition.operator(kernels.compute if listed else None)),
            (LOWERINGS, kernels.lowering()),
            (PROTOTYPES, Prototype(bool(listed), cuda is not None, validator and _callable(validator))),
            schema=definition.schema,
        )

    def add_activation(
        self, name: str, formula: _Function, *, attributes: Mapping[str, Any] | None = None, doc: str = ""
    ) -> None:
        """`formula(call, x)` gives an `Element` from an `Element`. It joins the kernel before it where it can."""
        definition = Definition(name, doc, ["x"], (), ["y"], attributes, FLOATS, lambda call, x: x.shape)
        activation = Activation(_callable(formula))
        entries = (OPERATORS, definition.operator(activation.compute)), (LOWERINGS, activation.lowering())
        self._staging.add(name, doc, *entries, schema=definition.schema)

    def add_stand_in(self, name: str, *, inputs: int, outputs: int, doc: str = "") -> None:
        """A network with it loads and can be described, and runs where an operator or a fusing rule replaces it."""
        split_name(name)
        if not (
            isinstance(inputs, int)
            and isinstance(outputs, int)
            and inputs >= 0
            and max(inputs, outputs) < 2**31
            and outputs > 0
        ):
            raise InvalidArgumentError(f"{name}: a stand-in has a number of inputs, and at least one output")
        self._staging.add(name, doc, (STAND_INS, (inputs, outputs)))

    def add_fusing_rule(
        self,
        name: str,
        *,
        pattern: str,
        replacement: str,
        conditions: Mapping[str, Callable[[Match], object]] | None = None,
        attributes: Callable[[Match], Mapping[str, Any]] | None = None,
        doc: str = "",
    ) -> None:
        """Both are expressions such as `Mul(x, Sigmoid(x))`. `attributes` gives those of the replacement's last layer.

        `conditions` maps what the report is to say of a near match to the test that it failed.
        """
        rule = pattern_rule(name, pattern, replacement, conditions or {}, attributes)
        summary = doc or f"{' '.join(pattern.split())}   ->   {' '.join(replacement.split())}"
        self._staging.add(name, summary, (RULES, (rule.pattern.operator, rule)))

    def add_pass(self, name: str, function: Callable[[ir.Graph], object], *, doc: str = "") -> None:
        """`function` edits a plan's copy of the graph, before the built-in passes. It must keep what it computes."""
        checked = checked_pass(name, _callable(function))
        self._staging.add(name, doc or inspect.getdoc(function) or "", (PASSES, checked), (EXTENSIONS, checked))

    def add_weights_loader(self, name: str, read: Callable[[Path], Mapping[str, np.ndarray]], *, doc: str = "") -> None:
        """`read` gives the arrays of a checkpoint whose file's suffix is `name`."""
        if not (isinstance(name, str) and name.replace("_", "").isalnum() and name == name.lower()):
            raise InvalidArgumentError(
                f"a weights loader is named by a suffix in lower case, such as 'npz', not {name!r}"
            )

        def checked(path: Path) -> dict[str, np.ndarray]:
            try:
                return {key: np.asarray(array) for key, array in read(path).items()}
            except Exception as error:  # It is a plugin's code.
                raise ValueError(f"{type(error).__name__}: {error}") from error

        self._staging.add(name, doc or inspect.getdoc(_callable(read)) or "", (WEIGHTS_READERS, checked))

    def add_backend(self, name: str, backend: type[Backend], *, doc: str = "") -> None:
        """It is used only where it is named among the back ends."""
        if not (isinstance(name, str) and name.isidentifier()) or name == "auto":
            raise InvalidArgumentError(f"a back end is named by one word other than 'auto', not {name!r}")
        if not (inspect.isclass(backend) and issubclass(backend, Backend)) or inspect.isabstract(backend):
            raise InvalidArgumentError(f"{name}: expected a subclass of Backend with survey, refusal and compile")
        self._staging.add(name, doc or inspect.cleandoc(backend.__doc__ or ""), (BACKENDS, adapt(name, backend)))


def _callable(function: Any) -> Any:
    if not callable(function):
        raise InvalidArgumentError(f"expected a function, not {function!r}")
    return function
