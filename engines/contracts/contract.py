"""Parses contract frontmatter into a `Contract` with compiled schemas and a digest.

The digest covers everything except `name`, `description` and `x-` extensions.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.schema import ReadSchema, Schema, SchemaWrapper
from ninelives.engines.contracts.values import compute_digest, copy_json
from ninelives.engines.contracts.versions import VERSION_PATTERN

_EXTENSION = re.compile(r"x-[A-Za-z][\w.:-]{0,127}", re.ASCII)

ContractId = Annotated[str, Meta(max_length=128, pattern=r"^[a-z][a-z0-9]*([._-][a-z0-9]+)+\Z")]
SemanticVersion = Annotated[str, Meta(pattern=rf"^{VERSION_PATTERN}\Z")]
ContractType = Literal["record", "event", "action"]

# The schemas that each contract type may have. The first is required.
_SCHEMA_NAMES = {
    "record": ("record_schema", "binding_schema"),
    "event": ("data_schema", "source_schema"),
    "action": ("input_schema", "output_schema", "error_schema", "provider_schema"),
}


class Behavior(Struct, frozen=True, forbid_unknown_fields=True):
    idempotency: Literal["none", "optional", "required"] = "none"
    cancellation: Literal["none", "cooperative"] = "none"


class Contract(Struct, frozen=True):
    contract_type: ContractType
    id: str
    version: str
    digest: str
    schemas: Mapping[str, Schema]
    behavior: Behavior

    def __str__(self) -> str:
        return f"{self.id} {self.version}"

    def find_violation(self, schema_name: str, value: Any) -> str | None:
        """Return why `value` does not match the schema `schema_name`, or None if it does.

        A schema that the contract omits accepts any value.
        """
        return (
            self.schemas[schema_name].find_violation(value) if schema_name in self.schemas else None
        )

    def find_binding_violation(self, schema_name: str, binding: Any) -> str | None:
        """Like `find_violation`, but an omitted schema accepts only the empty binding."""
        if schema_name not in self.schemas and binding != {}:
            return f"{self} has no {schema_name}, so the binding must be empty"
        return self.find_violation(schema_name, binding)


class _Header(Struct, forbid_unknown_fields=True):
    kind: Literal["mdbase.contract"]
    contract_type: ContractType
    id: ContractId
    version: SemanticVersion
    name: Annotated[str, Meta(min_length=1)] | UnsetType = UNSET
    description: str = ""
    behavior: Behavior | UnsetType = UNSET


def parse_contract(frontmatter: object, read_schema: ReadSchema | None = None) -> Contract:
    try:
        return _parse_fields(strip_extensions(copy_json(frontmatter)), read_schema)
    except ValueError as error:
        raise ContractError("invalid_data_contract", str(error)) from None


def strip_extensions(frontmatter: object) -> dict[str, Any]:
    fields = msgspec.convert(frontmatter, dict[str, Any])
    return {key: value for key, value in fields.items() if not _EXTENSION.fullmatch(key)}


def _parse_fields(fields: dict[str, Any], read_schema: ReadSchema | None) -> Contract:
    wrappers = {key: fields.pop(key) for key in list(fields) if key.endswith("_schema")}
    header = msgspec.convert(fields, _Header)
    allowed_names = _SCHEMA_NAMES[header.contract_type]
    if allowed_names[0] not in wrappers:
        raise ValueError(f"{header.contract_type} contracts need `{allowed_names[0]}`")
    if header.behavior and header.contract_type != "action":
        raise ValueError("only action contracts have `behavior`")
    schemas = {}
    for key, wrapper in wrappers.items():
        if key not in allowed_names:
            raise ValueError(f"{header.contract_type} contracts have no `{key}`")
        try:
            schemas[key] = msgspec.convert(wrapper, SchemaWrapper).compile(read_schema)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    digested_fields = {
        key: value for key, value in fields.items() if key not in ("name", "description")
    }
    digested_fields |= {key: schema.document for key, schema in schemas.items()}
    return Contract(
        header.contract_type,
        header.id,
        header.version,
        compute_digest(digested_fields),
        schemas,
        header.behavior or Behavior(),
    )
