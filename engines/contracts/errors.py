"""The base class of errors with a code, and the contract errors. mdbase fixes their codes."""

from typing import Literal

ContractErrorCode = Literal[
    "invalid_data_contract",
    "data_contract_not_found",
    "data_contract_conflict",
    "data_contract_version_mismatch",
    "data_contract_binding_invalid",
    "data_contract_field_invalid",
    "data_contract_record_invalid",
]


class EngineError[C: str](Exception):
    """A rejected operation, with a machine-readable `code` and a human-readable `message`."""

    def __init__(self, code: C, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class ContractError(EngineError[ContractErrorCode]):
    """A contract, type or record that cannot be used."""
