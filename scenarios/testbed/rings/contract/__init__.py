"""The contract ring: projects one record through the contracts that its type implements."""

from ninelives.scenarios.testbed.rings import Ring

# core.shared-type-contracts is not declared: it expects a view without a field that its type maps.
ring = Ring(
    profile="data_contracts",
    roles=("contract_store", "record_consumer"),
    official_scenarios=("core.shared-contract-consumers",),
)
