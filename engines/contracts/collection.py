"""A set of contracts and record types, and the projection of records through them.

Every type is always resolved against the current set of contracts.
"""

from typing import Any

from ninelives.engines.contracts.contract import Contract, parse_contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.index import ContractIndex
from ninelives.engines.contracts.record_type import RecordType, parse_type
from ninelives.engines.contracts.schema import ReadSchema


class Collection:
    def __init__(self) -> None:
        self.contracts = ContractIndex()
        self.types: dict[str, RecordType] = {}

    def add_contract(self, frontmatter: object, read_schema: ReadSchema | None = None) -> Contract:
        """Add a contract and resolve each type again. If a type becomes invalid, add nothing."""
        contract = parse_contract(frontmatter, read_schema)
        if self.types:
            contracts = ContractIndex([*self.contracts, contract])
            self.types |= {
                name: record_type.resolve_entries(contracts)
                for name, record_type in self.types.items()
            }
        self.contracts.add(contract)
        return contract

    def add_type(self, frontmatter: object, read_schema: ReadSchema | None = None) -> RecordType:
        record_type = parse_type(frontmatter, self.contracts, read_schema)
        if record_type.name in self.types:
            raise ContractError("data_contract_conflict", f"two types are named {record_type.name}")
        self.types[record_type.name] = record_type
        return record_type

    def project(self, record: object, contract_id: str, version: str) -> dict[str, Any]:
        """Return a new view of `record`, through the type that its `type` key names.

        `version` is a requirement, which the version that the type implements must satisfy.
        """
        self.contracts.resolve_requirement(contract_id, version)
        name = record.get("type") if isinstance(record, dict) else None
        if not isinstance(name, str):
            raise ContractError(
                "data_contract_record_invalid", "the record has no string `type` key"
            )
        if name not in self.types:
            raise ContractError("data_contract_not_found", f"no type is named {name!r}")
        return self.types[name].project(record, contract_id, version)
