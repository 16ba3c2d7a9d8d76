"""The interop operations on events.

The parameters `data`, `range` and `ranges` override the defaults.
"""

import copy
from itertools import cycle
from typing import Any

from ninelives.engines.bridge.bridge import PublishResult
from ninelives.engines.bridge.declarations import Source
from ninelives.engines.bridge.events import get_event_contract
from ninelives.engines.contracts.fields import get_field
from ninelives.harness.model.errors import BadInput
from ninelives.scenarios.testbed.rings.interop.environment import (
    DEFAULT_RANGE,
    BridgeEnvironment,
    create_requirement,
    is_exact_contract,
)
from ninelives.scenarios.testbed.session import ActorNames, RunSession

_DEFAULT_DATA = {"record_id": "note-1", "revision": 1}
_DEFAULT_RANGES = [DEFAULT_RANGE, ">=1.0.0 <2.0.0"]
_ANY_VERSION = ">=0.0.0-0"


def run_multicast(session: RunSession) -> None:
    environment = BridgeEnvironment()
    fixture = session.get_fixtures("contract")[0]
    event_id = session.get_parameter("event_id", str)
    with session.record_step("arrange", "source", "event-source.register") as entry:
        resolved = (
            environment.get_client("source").register_source(Source(fixture)).contracts[0].resolved
        )
        entry.facts = {"contract": resolved.id, "version": resolved.version}
    ranges = cycle(session.get_parameter("ranges", list[str], []) or _DEFAULT_RANGES)
    for consumer in session.get_parameter("consumers", ActorNames):
        _subscribe_consumer(session, environment, consumer, fixture, next(ranges))
    published = None
    with session.record_step("act", "source", "event.publish") as entry:
        published = _publish_event(
            environment, fixture, session.get_parameter("data", Any, _DEFAULT_DATA), id=event_id
        )
        entry.facts = {"event_id": published.event["id"]}
    if published is None:
        _record_deliveries(session, environment, "bridge")
        return
    copies = [published.event] + [event for _, event in environment.deliveries]
    _record_deliveries(
        session,
        environment,
        "bridge",
        consumers=[consumer for consumer, _ in environment.deliveries],
        duplicate=published.duplicate,
        exact_contract=all(
            is_exact_contract(get_event_contract(event), fixture) for event in copies
        ),
        specversion=copies[-1]["specversion"],
    )


def run_invalid_payload(session: RunSession) -> None:
    environment, fixture = _create_source_and_consumer(session)
    with session.record_step("act", "source", "event.publish"):
        _publish_event(environment, fixture, session.get_parameter("data", Any))
    _record_deliveries(session, environment, "consumer")


def run_repeated_publish(session: RunSession) -> None:
    """Publish each item of `payloads` with the same `event_id`."""
    environment, fixture = _create_source_and_consumer(session)
    event_id = session.get_parameter("event_id", str)
    for data in session.get_parameter("payloads", list[Any]):
        with session.record_step("act", "source", "event.publish") as entry:
            entry.facts = {
                "duplicate": _publish_event(environment, fixture, data, id=event_id).duplicate
            }
    _record_deliveries(session, environment, "consumer")


def run_digest_drift(session: RunSession) -> None:
    environment = BridgeEnvironment()
    fixture = session.get_fixtures("contract")[0]
    drifted_fixture = _mutate_fixture(fixture, session.get_parameter("mutate", str))
    with session.record_step("arrange", "source-alpha", "event-source.register") as entry:
        environment.get_client("source-alpha").register_source(Source(fixture))
        entry.facts = {"sources": len(environment.bridge.list_sources())}
    with session.record_step("act", "source-beta", "event-source.register") as entry:
        environment.get_client("source-beta").register_source(Source(drifted_fixture))
        entry.facts = {"sources": len(environment.bridge.list_sources())}
    source_count = len(environment.bridge.list_sources())
    session.add_entry(
        "observe",
        "bridge",
        "registry.inspect",
        "succeeded",
        atomic=source_count == 1,
        sources=source_count,
    )


def _create_source_and_consumer(session: RunSession) -> tuple[BridgeEnvironment, Any]:
    environment = BridgeEnvironment()
    fixture = session.get_fixtures("contract")[0]
    with session.record_step("arrange", "source", "event-source.register") as entry:
        declaration = environment.get_client("source").register_source(Source(fixture))
        entry.facts = {"contract": declaration.contracts[0].resolved.id}
    _subscribe_consumer(
        session,
        environment,
        "consumer",
        fixture,
        session.get_parameter("range", str, DEFAULT_RANGE),
    )
    return environment, fixture


def _subscribe_consumer(
    session: RunSession,
    environment: BridgeEnvironment,
    consumer: str,
    fixture: Any,
    version_range: str,
) -> None:
    with session.record_step("arrange", consumer, "event.subscribe") as entry:
        environment.subscribe(consumer, create_requirement(fixture, version_range))
        entry.facts = {"version": version_range}


def _publish_event(
    environment: BridgeEnvironment, fixture: Any, data: Any, **attributes: str
) -> PublishResult:
    return environment.get_client("source").publish(
        create_requirement(fixture, _ANY_VERSION), data, **attributes
    )


def _record_deliveries(
    session: RunSession, environment: BridgeEnvironment, actor: str, **facts: Any
) -> None:
    with session.record_step("observe", actor, "event.deliver") as entry:
        entry.outcome = "succeeded" if environment.deliveries else "skipped"
        entry.facts = facts | {"deliveries": len(environment.deliveries)}


def _mutate_fixture(fixture: Any, path: str) -> Any:
    """Copy `fixture` and change the value at `path`. An absent value is treated as 1."""
    mutant = copy.deepcopy(fixture)
    *parents, key = path.split(".")
    parent = get_field(mutant, parents)
    value = parent.get(key, 1) if isinstance(parent, dict) else None
    if isinstance(value, bool):
        parent[key] = not value
    elif isinstance(value, (int, float)):
        parent[key] = value + 1
    elif isinstance(value, str):
        parent[key] = f"{value}-changed"
    else:
        raise BadInput(f"`mutate` must name a number, string or boolean of the contract: {path!r}")
    return mutant
