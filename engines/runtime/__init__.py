"""A durable workflow runtime: events start runs, which leased workers execute despite crashes."""

from ninelives.engines.runtime.catalog import Catalog
from ninelives.engines.runtime.errors import WorkflowError
from ninelives.engines.runtime.provider import Action, Effects, Provider, StoredProvider
from ninelives.engines.runtime.records import Admission, Attempt, Lease, Plan, Run
from ninelives.engines.runtime.runtime import Runtime

__all__ = [
    "Action",
    "Admission",
    "Attempt",
    "Catalog",
    "Effects",
    "Lease",
    "Plan",
    "Provider",
    "Run",
    "Runtime",
    "StoredProvider",
    "WorkflowError",
]
