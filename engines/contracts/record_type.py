"""Record types, and the mapping of their fields onto the record contracts they implement.

A mapping is validated when the type is resolved; a record and its view, on each projection.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ninelives.engines.contracts.contract import Contract, ContractId, strip_extensions
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.fields import ABSENT, FieldPath, get_field, parse_field, set_field
from ninelives.engines.contracts.index import ContractIndex
from ninelives.engines.contracts.schema import ReadSchema, Schema, SchemaWrapper
from ninelives.engines.contracts.values import copy_json
from ninelives.engines.contracts.versions import matches_requirement, parse_requirement


class _ImplementsEntry(Struct, forbid_unknown_fields=True):
    """One entry of `implements`. `version` is a version requirement."""

    contract: ContractId
    version: str
    fields: dict[str, str]
    binding: dict[str, Any] = {}

    def __post_init__(self) -> None:
        parse_requirement(self.version)


class Implementation(Struct, frozen=True):
    contract: Contract
    """The version that the entry's requirement resolved to."""
    fields: tuple[tuple[FieldPath, FieldPath], ...]
    """Pairs of contract field and record field."""
    binding: dict[str, Any]


class RecordType(Struct, frozen=True):
    name: str
    schema: Schema
    read_defaults: dict[str, Any]
    entries: tuple[_ImplementsEntry, ...]
    implements: Mapping[str, Implementation] = {}
    """By contract id, in the order written."""

    def resolve_entries(self, contracts: ContractIndex) -> RecordType:
        """Return a copy with each entry validated against the highest version that satisfies it."""
        implements = {}
        for entry in self.entries:
            if entry.contract in implements:
                raise ContractError(
                    "invalid_data_contract", f"{entry.contract} is implemented twice"
                )
            contract = contracts.resolve_requirement(entry.contract, entry.version)
            implements[contract.id] = _build_implementation(contract, entry, self.schema)
        return msgspec.structs.replace(self, implements=implements)

    def project(self, record: object, contract_id: str, requirement: str) -> dict[str, Any]:
        """Return the contract's view of `record`: only the mapped fields, with unchanged values."""
        implementation = self.implements.get(contract_id)
        if implementation is None:
            message = f"the type {self.name} does not implement {contract_id}"
            raise ContractError("data_contract_not_found", message)
        contract = implementation.contract
        if not matches_requirement(contract.version, requirement):
            message = f"the type {self.name} implements {contract}, which is outside {requirement}"
            raise ContractError("data_contract_version_mismatch", message)
        fields = self._read_record(record)
        view: dict[str, Any] = {}
        for contract_field, record_field in implementation.fields:
            if (value := get_field(fields, record_field)) is not ABSENT:
                set_field(view, contract_field, value)
        if violation := contract.find_violation("record_schema", view):
            raise ContractError(
                "data_contract_record_invalid", f"the view for {contract}: {violation}"
            )
        return view

    def _read_record(self, record: object) -> dict[str, Any]:
        """Validate `record`, then apply `read_defaults`, which never satisfy a required field."""
        try:
            fields: dict[str, Any] = copy_json(record)
        except ValueError as error:
            raise ContractError("data_contract_record_invalid", str(error)) from None
        if violation := self.schema.find_violation(fields):
            raise ContractError(
                "data_contract_record_invalid", f"not a valid {self.name}: {violation}"
            )
        return {**copy_json(self.read_defaults), **fields} if self.read_defaults else fields


class _CollectionSection(Struct):
    read_defaults: dict[str, Any] = {}


class _Frontmatter(Struct, forbid_unknown_fields=True):
    kind: Literal["mdbase.type"]
    name: Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,127}\Z")]
    schema: SchemaWrapper
    version: Annotated[int, Meta(ge=1)] = 1
    description: str = ""
    implements: list[dict[str, Any]] = []
    collection: _CollectionSection = msgspec.field(default_factory=_CollectionSection)
    # These sections control file matching and writing, and do not affect a view.
    match: dict[str, Any] = {}
    lifecycle: dict[str, Any] = {}
    migrations: list[Any] = []  # No longer in the standard, but existing type files have it.


def parse_type(
    frontmatter: object, contracts: ContractIndex, read_schema: ReadSchema | None = None
) -> RecordType:
    try:
        parsed = msgspec.convert(strip_extensions(copy_json(frontmatter)), _Frontmatter)
        schema = parsed.schema.compile(read_schema)
        entries = [
            msgspec.convert(strip_extensions(entry), _ImplementsEntry)
            for entry in parsed.implements
        ]
    except ValueError as error:
        raise ContractError("invalid_data_contract", f"not a valid type: {error}") from None
    record_type = RecordType(parsed.name, schema, parsed.collection.read_defaults, tuple(entries))
    return record_type.resolve_entries(contracts)


def _build_implementation(
    contract: Contract, entry: _ImplementsEntry, schema: Schema
) -> Implementation:
    if contract.contract_type != "record":
        raise ContractError("invalid_data_contract", f"{contract} is not a record contract")
    try:
        fields = _map_fields(entry.fields, contract.schemas["record_schema"], schema)
    except ValueError as error:
        raise ContractError("data_contract_field_invalid", f"{contract}: {error}") from None
    if violation := contract.find_binding_violation("binding_schema", entry.binding):
        raise ContractError("data_contract_binding_invalid", violation)
    return Implementation(contract, fields, entry.binding)


def _map_fields(
    fields: dict[str, str], view_schema: Schema, record_schema: Schema
) -> tuple[tuple[FieldPath, FieldPath], ...]:
    pairs = []
    for contract_field, record_field in fields.items():
        target = parse_field(contract_field)
        source = parse_field(record_field)
        if not view_schema.declares_field(target, in_lists=False):
            raise ValueError(f"the contract declares no field {contract_field!r}")
        if not record_schema.declares_field(source, in_lists=True):
            raise ValueError(f"the type declares no field {record_field!r}")
        pairs.append((target, source))
    targets = sorted(target for target, _ in pairs)
    for outer, inner in pairwise(targets):
        if inner[: len(outer)] == outer:
            raise ValueError(f"the field {'.'.join(inner)!r} is mapped twice")
    if unmapped := view_schema.get_required_fields() - {target[0] for target in targets}:
        raise ValueError(f"required fields are not mapped: {', '.join(sorted(unmapped))}")
    return tuple(pairs)
