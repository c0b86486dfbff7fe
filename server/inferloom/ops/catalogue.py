"""The operators that can be composed, with their names and documentation."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from inferloom.errors import NotFoundError
from inferloom.graph.attribute_text import attribute_text
from inferloom.ops import mutation
from inferloom.ops.base import INTERNAL, OPERATORS, schema_for
from inferloom.registry import import_installed_plugins, remembered
from inferloom_client.operators import OperatorInfo, Parameter

# Composed operators follow this operator set, or the first one that has them if they are newer.
OPSET = 21

_Option = OpSchema.FormalParameterOption


@dataclass(frozen=True)
class Signature:
    """An operator in one version. With no schema it takes any inputs, and attributes of any kind."""

    domain: str
    op_type: str
    version: int

    @property
    def name(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def schema(self) -> OpSchema | None:
        return mutation.SCHEMA if self.name == mutation.ASSIGN else schema_for(self.op_type, self.version, self.domain)

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return _describe(self).inputs

    @property
    def attribute_kinds(self) -> dict[str, ir.AttributeType]:
        return {each.name: ir.AttributeType[each.type.upper()] for each in _describe(self).attributes}

    @property
    def output_range(self) -> range:
        return range(max(self.schema.min_output, 1), self.schema.max_output + 1) if self.schema else range(1, 2**31)

    def check_counts(self, given: Sequence[bool], outputs: int, captured: int = 0) -> None:
        """Raises ValueError unless it may have these inputs, of which the last `captured` are for its subgraphs."""
        if outputs not in self.output_range:
            raise ValueError(f"{self.name} cannot have {outputs} outputs")
        own, formals = given[: len(given) - captured], self.inputs
        least, most = (self.schema.min_input, self.schema.max_input) if self.schema else (0, len(own))
        if not least <= len(own) <= most or not 0 <= captured <= len(given) or not all(given[len(own) :]):
            names = ", ".join(each.name + "..." * each.variadic for each in formals)
            raise ValueError(f"{self.name} cannot have {len(own)} inputs; it takes ({names})")
        for slot, is_given in enumerate(own):
            if not is_given and (formal := formals[min(slot, len(formals) - 1)]).required:
                raise ValueError(f"{self.name} lacks its input {formal.name!r}")

    def output_names(self, node: str, count: int) -> list[str]:
        *fixed, last = _describe(self).outputs
        names = [each.name for each in fixed]
        names += [f"{last.name}{number}" for number in range(count - len(fixed))] if last.variadic else [last.name]
        return [f"{node}_{name}" for name in names[:count]]

    def describe(self) -> OperatorInfo:
        return _describe(self)


def signature_of(node: ir.Node) -> Signature:
    return Signature(node.domain, node.op_type, node.version or 1)


def operator_names(aliases: bool) -> list[str]:
    import_installed_plugins()
    return sorted(name for name, each in _by_name().items() if aliases or name == each.name)


def find_operator(name: str) -> Signature:
    import_installed_plugins()
    known = _by_name()
    if name not in known:
        near = difflib.get_close_matches(name[:200], known, 1)
        raise NotFoundError(f"no operator is named {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
    return known[name]


@remembered
def _by_name() -> dict[str, Signature]:
    first: dict[tuple[str, str], int] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        key = (schema.domain, schema.name)
        first[key] = min(first.get(key, schema.since_version), schema.since_version)
    signatures = [
        Signature(schema.domain, schema.name, schema.since_version if schema.domain else max(OPSET, first[key]))
        for schema in onnx.defs.get_all_schemas()
        if (key := (schema.domain, schema.name)) and not schema.deprecated and "training" not in schema.domain
    ]
    known = {each.name: each for each in signatures}
    for name in (*OPERATORS, mutation.ASSIGN):
        domain, _, op_type = name.rpartition(".")
        if domain and domain != INTERNAL:
            known.setdefault(name, Signature(domain, op_type, 1))
    for each in sorted(known.values(), key=lambda each: each.name):
        known.setdefault(each.op_type if each.domain else f"ai.onnx.{each.op_type}", each)
    return known


@remembered
def _describe(signature: Signature) -> OperatorInfo:
    schema = signature.schema
    aliases = tuple(name for name, each in _by_name().items() if each.name == signature.name and name != each.name)
    if schema is None:
        inputs, outputs = (Parameter(name, "tensor", "", False, True) for name in ("inputs", "output"))
        return OperatorInfo(signature.name, aliases, signature.version, "", (inputs,), (), (outputs,))
    allowed = {each.type_param_str: ", ".join(sorted(each.allowed_type_strs)) for each in schema.type_constraints}

    def tensor(each: OpSchema.FormalParameter) -> Parameter:
        types = allowed.get(each.type_str, each.type_str)
        return Parameter(
            each.name, types, each.description, each.option != _Option.Optional, each.option == _Option.Variadic
        )

    def attribute(each: OpSchema.Attribute) -> Parameter:
        default = attribute_text(ir.serde.deserialize_attribute(each.default_value)) if each.default_value.type else ""
        return Parameter(
            each.name, str(each.type).rpartition(".")[2].lower(), each.description, each.required, False, default
        )

    return OperatorInfo(
        signature.name,
        aliases,
        signature.version,
        (schema.doc or "").strip(),
        tuple(map(tensor, schema.inputs)),
        tuple(attribute(each) for _, each in sorted(schema.attributes.items())),
        tuple(map(tensor, schema.outputs)),
    )
