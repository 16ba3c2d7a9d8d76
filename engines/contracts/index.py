"""An index of contracts by id and exact version. Each pair maps to exactly one digest."""

from collections.abc import Iterable, Iterator

from ninelives.engines.contracts.contract import Contract
from ninelives.engines.contracts.errors import ContractError
from ninelives.engines.contracts.versions import (
    find_highest_version,
    matches_requirement,
    parse_requirement,
)


class ContractIndex:
    def __init__(self, contracts: Iterable[Contract] = ()) -> None:
        self._by_id: dict[str, dict[str, Contract]] = {}
        for contract in contracts:
            self.add(contract)

    def __iter__(self) -> Iterator[Contract]:
        return (contract for versions in self._by_id.values() for contract in versions.values())

    def check(self, contract: Contract) -> None:
        """Raise if `add` would reject `contract`. The index is not modified."""
        existing = self._by_id.get(contract.id, {}).get(contract.version, contract)
        if existing.digest != contract.digest:
            raise ContractError(
                "data_contract_conflict",
                f"{contract} already has digest {existing.digest}, not {contract.digest}",
            )

    def add(self, contract: Contract) -> None:
        self.check(contract)
        self._by_id.setdefault(contract.id, {})[contract.version] = contract

    def get_versions(self, contract_id: str) -> list[Contract]:
        return list(self._by_id.get(contract_id, {}).values())

    def resolve_requirement(self, contract_id: str, requirement: str) -> Contract:
        """Return the highest version of `contract_id` that satisfies `requirement`."""
        versions = self._by_id.get(contract_id)
        if versions is None:
            raise ContractError("data_contract_not_found", f"no contract is named {contract_id}")
        try:
            parse_requirement(requirement)
        except ValueError as error:
            raise ContractError("data_contract_version_mismatch", str(error)) from None
        matching = [version for version in versions if matches_requirement(version, requirement)]
        if not matching:
            raise ContractError(
                "data_contract_version_mismatch",
                f"{contract_id} has versions {', '.join(versions)}; none satisfies {requirement}",
            )
        return versions[find_highest_version(matching)]
