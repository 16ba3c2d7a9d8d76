"""Parses a Jepsen history (JSON, JSON Lines or EDN) and pairs its events into calls.

Malformed input raises `BadInput` with the file and line. Line numbers are computed only then, so
valid input does not pay for them.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec

from ninelives.harness.checking.events import JepsenEvent, ProcessId
from ninelives.harness.checking.nemesis import find_nemesis_processes
from ninelives.harness.checking.operations import CallHistory, CallRecord, format_short_value
from ninelives.harness.checking.values import decode_value, tag_sets
from ninelives.harness.model.errors import BadInput, format_decode_error
lazy from ninelives.harness.checking import edn

type _FormatPosition = Callable[[int], str]

_decode_event = msgspec.json.Decoder(JepsenEvent).decode
_decode_event_array = msgspec.json.Decoder(list[JepsenEvent]).decode
_JSON_ARRAY_PREFIX = re.compile(rb'\s*\[\s*\{\s*"')
_JSON_LINES_PREFIX = re.compile(rb'\s*\{\s*"')
_NONBLANK_LINE = re.compile(rb"\S[^\r\n]*")
_NULL_LITERAL = re.compile(rb"null")
_UPDATE_OPERATIONS = ("write", "cas")
# Enough to recognize a value that is not an event, such as the header of a CSV file.
_MAX_INVALID_VALUE_LENGTH = 40


def parse_file(data: bytes, file_name: str) -> CallHistory:
    """Parse `data`, whose format is detected from its first characters."""
    if _JSON_ARRAY_PREFIX.match(data):
        return _parse_json_array(data, file_name)
    if _JSON_LINES_PREFIX.match(data):
        return _parse_json_lines(data, file_name)
    return _parse_edn(data, file_name)


def convert_events(events: Iterable[Mapping[str, Any]]) -> CallHistory:
    """Pair Jepsen events that are already Python values."""
    texts = (msgspec.json.encode(tag_sets(event)) for event in events)
    return _parse_event_texts(texts, "event {}".format)


def _parse_json_array(data: bytes, file_name: str) -> CallHistory:
    def format_position(position: int) -> str:
        end = 0
        for event in msgspec.json.decode(data, type=list[msgspec.Raw])[: position + 1]:
            start = data.index(event, end)
            end = start + len(event)
        return f"{_format_location(file_name, data, start)}, event {position}"

    try:
        try:
            return _pair_events(_decode_event_array(data), format_position)
        except msgspec.ValidationError, UnicodeDecodeError:
            # To decode the events separately is slower, but identifies the invalid one.
            texts = msgspec.json.decode(data, type=list[msgspec.Raw])
            return _parse_event_texts(texts, format_position)
    except msgspec.DecodeError as error:
        # msgspec gives the offset only in its message.
        match = re.search(r" \(byte (\d+)\)", str(error))
        offset = int(match[1]) if match else len(data.rstrip())
        raise BadInput(f"{_format_location(file_name, data, offset)}: {error}") from None
    except RecursionError as error:
        raise BadInput(f"{file_name}: {format_decode_error(error)}") from None


def _parse_json_lines(data: bytes, file_name: str) -> CallHistory:
    def format_position(position: int) -> str:
        line = next(islice(_NONBLANK_LINE.finditer(data), position, None))
        return _format_location(file_name, data, line.start())

    return _parse_event_texts(filter(bytes.strip, data.splitlines()), format_position)


def _parse_edn(data: bytes, file_name: str) -> CallHistory:
    event_offsets: list[int] = []

    def format_offset(character_offset: int) -> str:
        return _format_location(file_name, data, len(text[:character_offset].encode()))

    def format_position(position: int) -> str:
        return format_offset(event_offsets[position])

    def iter_json_texts() -> Iterator[bytes]:
        for offset, event in edn.read_events(text):
            if not isinstance(event, dict):
                raise BadInput(
                    f"{format_offset(offset)}: an event is a JSON object or an EDN map, "
                    f"not {format_short_value(event, _MAX_INVALID_VALUE_LENGTH)}"
                )
            event_offsets.append(offset)
            yield msgspec.json.encode(event)

    try:
        text = data.decode()
        return _parse_event_texts(iter_json_texts(), format_position)
    except UnicodeDecodeError as error:
        location = _format_location(file_name, data, error.start)
        raise BadInput(f"{location}: the file is not UTF-8 text") from None
    except edn.EdnError as error:
        raise BadInput(f"{format_offset(error.offset)}: EDN is malformed: {error}") from None


def _format_location(file_name: str, data: bytes, offset: int) -> str:
    lf_count, cr_count, crlf_count = (data.count(end, 0, offset) for end in (b"\n", b"\r", b"\r\n"))
    return f"{file_name}, line {lf_count + cr_count - crlf_count + 1}"


def _parse_event_texts(
    texts: Iterable[bytes | msgspec.Raw], format_position: _FormatPosition
) -> CallHistory:
    return _pair_events(_decode_events(texts, format_position), format_position)


def _decode_events(
    texts: Iterable[bytes | msgspec.Raw], format_position: _FormatPosition
) -> list[JepsenEvent]:
    events: list[JepsenEvent] = []
    try:
        for text in texts:
            events.append(_decode_event(text))
    except msgspec.ValidationError as error:
        raise BadInput(f"{format_position(len(events))}: not a Jepsen event: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
        raise BadInput(f"{format_position(len(events))}: {format_decode_error(error)}") from None
    return events


def _pair_events(events: list[JepsenEvent], format_position: _FormatPosition) -> CallHistory:
    history = CallHistory([], format_position)
    open_calls: dict[ProcessId, CallRecord] = {}
    nemesis_processes = find_nemesis_processes(events)
    for position, event in enumerate(events):
        process = event.process
        if process in nemesis_processes:
            continue
        call = open_calls.pop(process, None)
        if event.type == "invoke":
            if call is not None:
                raise history.create_input_error(
                    position,
                    f"process {format_short_value(process)} invokes again "
                    f"while its operation at {format_position(call.start)} is open",
                )
            call_id = position if event.index is None else event.index
            call = CallRecord(call_id, process, event.f, event.value, position)
            open_calls[process] = call
            history.calls.append(call)
        elif call is None:
            raise history.create_input_error(
                position,
                f"unpaired completion: process {format_short_value(process)} "
                f"has no open invoke for this {event.type}",
            )
        elif event.f != call.name and event.f is not None:
            raise history.create_input_error(
                position,
                f"process {format_short_value(process)} invoked {format_short_value(call.name)} "
                f"but completes {format_short_value(event.f)}",
            )
        else:
            try:
                _complete_call(call, event, position)
            except (ValueError, TypeError, RecursionError) as error:
                raise history.create_input_error(position, format_decode_error(error)) from None
    return history


def _complete_call(call: CallRecord, event: JepsenEvent, position: int) -> None:
    if event.type == "ok" or event.type == "fail":
        call.outcome = event.type
        call.output = event.value
        call.end = position
    # A Jepsen client may choose what it writes after the invocation, which then has nil there.
    if (
        call.name in _UPDATE_OPERATIONS
        and _NULL_LITERAL.search(call.input)
        and _matches_template(decode_value(event.value), decode_value(call.input))
    ):
        call.input = event.value


def _matches_template(value: Any, template: Any) -> bool:
    """Return True if `value` equals `template` wherever that is not None."""
    if isinstance(value, tuple) and isinstance(template, tuple):
        return len(value) == len(template) and all(
            map(_matches_template, value, template, strict=True)
        )
    return template is None or bool(value == template)
