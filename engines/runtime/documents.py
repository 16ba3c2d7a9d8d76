"""Parses a workflow or policy document. An unsupported feature is rejected, never ignored."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ninelives.engines.bridge.envelopes import Record
from ninelives.engines.contracts.contract import strip_extensions
from ninelives.engines.contracts.values import compute_digest, copy_json
from ninelives.engines.runtime.errors import WorkflowError, WorkflowErrorCode

Identifier = Annotated[str, Meta(max_length=128, pattern=r"^[A-Za-z][A-Za-z0-9._:-]*\Z")]

_UNSUPPORTED_FEATURES = {
    "cancellation": "cancellation",
    "concurrency": "concurrency groups",
    "debounce": "timers",
    "for_each": "loops",
    "max_calls_per_run": "quotas",
    "max_items": "loops",
    "max_records_per_run": "quotas",
    "minimum_interval": "timers",
    "timeout": "timers",
    "timers": "timers",
    "vars": "variables",
}
# The keys below these fields are user-defined, so they are not checked.
_FREE_FORM_FIELDS = ("input", "key", "workflows")


def parse_document[D: Record](
    document: object, model: type[D], code: WorkflowErrorCode
) -> tuple[D, str]:
    """Return `document` as a `model`, and its revision: the digest of its whole content."""
    try:
        copy = copy_json(document)
        return msgspec.convert(_filter_supported(copy), model), compute_digest(copy)
    except ValueError as error:
        raise WorkflowError(code, str(error)) from None


def make_unsupported_error(subject: str, feature: str) -> WorkflowError:
    return WorkflowError(
        "unsupported_feature", f"{subject} needs {feature}, which this runtime does not support"
    )


def _filter_supported(part: Any) -> Any:
    """Return `part` without extensions, or raise `unsupported_feature`."""
    if isinstance(part, list):
        return [_filter_supported(item) for item in part]
    if not isinstance(part, dict):
        return part
    for field in part:
        if field in _UNSUPPORTED_FEATURES:
            raise make_unsupported_error(f"`{field}`", _UNSUPPORTED_FEATURES[field])
    fields = strip_extensions(part).items()
    return {
        field: value if field in _FREE_FORM_FIELDS else _filter_supported(value)
        for field, value in fields
    }
