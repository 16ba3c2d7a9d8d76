"""Builds CloudEvents envelopes: dictionaries that name their exact contract and publisher."""

from functools import lru_cache
from typing import Any
from urllib.parse import quote

from msgspec import UNSET, UnsetType

from ninelives.engines.bridge.envelopes import (
    DATE_TIME,
    URI_REFERENCE,
    ExactContract,
    Identity,
    PortableId,
    Record,
    check_formats,
    format_current_time,
    generate_id,
    validate_record,
)
from ninelives.engines.bridge.payloads import validate_payload
from ninelives.engines.contracts.contract import Contract

CloudEvent = dict[str, Any]


class _Attributes(Record, frozen=True):
    """The attributes that a publisher may set."""

    id: PortableId
    time: str
    subject: str | UnsetType = UNSET
    correlationid: PortableId | UnsetType = UNSET
    causationid: PortableId | UnsetType = UNSET


def make_event(contract: Contract, source: Identity, data: object, **attributes: str) -> CloudEvent:
    """Return an event with a validated copy of `data`.

    `attributes` may set `id`, `time`, `subject`, `correlationid` and `causationid`.
    """
    payload = validate_payload(contract, "data_schema", data, "invalid_event_data")
    attributes = {"id": generate_id("evt"), "time": format_current_time()} | attributes
    record = validate_record(_Attributes(**attributes))
    check_formats(record, time=DATE_TIME, subject=URI_REFERENCE)
    return {
        "specversion": "1.0",
        "type": contract.id,
        "datacontenttype": "application/json",
        "dataschema": f"urn:mdbase:contract:{contract.id}:{contract.version}:{contract.digest}",
        "mdbaseprofile": "0.1",
        "mdbasecontractversion": contract.version,
        "mdbasecontractdigest": contract.digest,
        **_get_publisher_attributes(source),
        **attributes,
        "data": payload,
    }


def get_event_contract(event: CloudEvent) -> ExactContract:
    return ExactContract(
        event["type"], event["mdbasecontractversion"], event["mdbasecontractdigest"]
    )


# Every event of a publisher has the same attributes. The bound only caps memory.
@lru_cache(maxsize=1024)
def _get_publisher_attributes(source: Identity) -> dict[str, str]:
    instance = [source.instance_id] if source.instance_id else []
    parts = (
        quote(part, safe="") for part in (source.application, source.implementation, *instance)
    )
    attributes = {
        "source": f"urn:mdbase:app:{':'.join(parts)}",
        "mdbaseapplication": source.application,
        "mdbaseimplementation": source.implementation,
        "mdbaseimplementationversion": source.version,
    }
    return attributes | {"mdbaseinstanceid": instance[0]} if instance else attributes
