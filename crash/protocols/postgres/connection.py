"""Splits the messages of a Postgres client into batches, and finds the end of each reply.

A batch is a simple Query, the end of a COPY, or the extended messages up to a Sync, a Flush or the
Execute that ends a transaction. The next batch waits for its reply, whether or not it is a point.
"""

import hashlib
from collections import deque

from ninelives.crash.protocols.base import (
    InterceptOptions,
    ProtocolConnection,
    ProtocolError,
    Request,
    Stage,
    check_size,
)
from ninelives.crash.protocols.errors import ErrorInjection
from ninelives.crash.protocols.postgres import errors, framing
from ninelives.crash.protocols.postgres.request import (
    BoundStatement,
    CopyEndRequest,
    DisconnectRequest,
    ExecuteRequest,
    PostgresRequest,
    Statement,
)
from ninelives.crash.protocols.postgres.session import Batch, SessionState
from ninelives.crash.protocols.postgres.sql import get_sql

# Bounds memory: the start of a longer reply passes through, and only its end is intercepted.
_MAX_INTERCEPTED_BYTES = 1 << 20
_MAX_NAME_COUNT = 16_384  # Far above the size of any driver's statement cache.

_BIND, _CLOSE, _DESCRIBE, _EXECUTE, _FUNCTION, _FLUSH, _PARSE, _QUERY, _SYNC = b"BCDEFHPQS"
_TERMINATE, _COPY_DONE, _COPY_DATA, _COPY_FAIL, _PASSWORD = b"Xcdfp"
_BATCH_TERMINATORS = frozenset(b"QFSH")
_STANDALONE_KINDS = frozenset(b"Xcdfp")
_COPY_IN_KINDS = frozenset(b"dcfHS")
_FLUSH_MESSAGE = b"H\0\0\0\4"
_SYNC_MESSAGE = b"S\0\0\0\4"

_ROW, _ERROR, _READY, _KEY, _PARAMETERS, _COLUMNS, _COPY_IN, _COPY_BOTH = b"DEZKtTGW"
_STEP_TERMINATORS = frozenset(b"123TnCIs")
_ASYNCHRONOUS_KINDS = frozenset(b"ANS")  # Notifications, notices and changed settings.
_COPY_OUT_KINDS = frozenset(b"GHWd")

_UNKNOWN_SQL = get_sql(b"EXECUTE")
_FUNCTION_CALL_SQL = get_sql(b"FUNCTION CALL")


class _CopyIn:
    """A COPY FROM STDIN, from its CopyInResponse until its end is forwarded."""

    def __init__(self, calls: list[BoundStatement], is_extended: bool) -> None:
        self.calls = calls
        self.is_extended = is_extended
        self.data_hash = hashlib.sha256()


class PostgresConnection(ProtocolConnection):
    def __init__(self, options: InterceptOptions) -> None:
        super().__init__(options)
        self._is_started = False
        self._has_declined_encryption = False
        self._statements: dict[bytes, Statement] = {}
        self._portals: dict[bytes, BoundStatement] = {}
        self._session = SessionState(options)
        self._copy: _CopyIn | None = None

        # The batch that is being read from the client.
        self._batch = Batch()
        self._client_offset = 0

        # The batch that was read last. Each extended message is a step with its own reply.
        self._last_batch = Batch()
        self._steps: deque[Statement | None] = deque()
        self._terminator = _SYNC
        self._is_in_flight = False
        self._server_offset = 0
        self._is_skipping_to_sync = False
        self._is_relaying_copy = False

    def advance(self) -> Request | None:
        if self.from_server and not self.is_at(Stage.REPLY_INTERCEPTED) and self._read_server():
            return self.request
        if self.from_client and not self.is_at(Stage.REQUEST_INTERCEPTED):
            if not self._is_started:
                self._read_startup()
            if self._is_started and self._read_client():
                return self.request
        if self.is_client_closed and self.intercepts_close() and not self._is_busy():
            self._intercept(DisconnectRequest(b""))
            return self.request
        return None

    def forward(self) -> None:
        super().forward()
        self._is_in_flight = True
        self._copy = None

    def plan_errors(self) -> dict[str, ErrorInjection]:
        if isinstance(self.request, CopyEndRequest):
            return errors.plan_copy_errors(self.request.request_bytes)
        is_execution = isinstance(self.request, ExecuteRequest)
        return errors.plan_errors(self._last_batch) if is_execution else {}

    def has_pending_request(self) -> bool:
        is_queued = self._is_busy() and self.from_client[:1] not in b"X"
        return is_queued or super().has_pending_request()

    def is_awaiting_server(self) -> bool:
        return self._is_in_flight and self.request is None and not self.is_client_closed

    def intercepts_close(self) -> bool:
        is_enabled = self.options.intercepts_disconnects and not self.options.uses_version_1_points
        return is_enabled and self._session.has_had_point

    def decline_encryption(self) -> None:
        super().decline_encryption()
        self._has_declined_encryption = True

    def on_client_close(self) -> None:
        if self._has_declined_encryption and not self._is_started:
            raise ProtocolError("TLS is not supported: the client requires it; use sslmode=disable")

    def on_server_close(self) -> None:
        if not self.is_at(Stage.REPLY_INTERCEPTED):
            self._pass_to_client(len(self.from_server))

    def _is_busy(self) -> bool:
        return self._is_in_flight or self.request is not None

    def _intercept(self, request: PostgresRequest) -> None:
        request.session_log = self._session.log
        request.session_log.request_count += 1
        self.request = request

    def _read_startup(self) -> None:
        while not self._is_started and (end := framing.find_startup_end(self.from_client)):
            code = self.from_client[4:8]
            if code in framing.ENCRYPTION_REQUESTS:
                self.decline_encryption()
                del self.from_client[:end]
            elif code == framing.CANCEL_REQUEST or code.startswith(b"\0\3"):
                self._session.log.startup_message = self._pop_client_bytes(end)
                self.to_server += self._session.log.startup_message
                self._is_started = True
                self._is_in_flight = True
            else:
                raise framing.create_malformed_error("the connection does not open with protocol 3")

    def _read_client(self) -> bool:
        """Return True if a request was intercepted."""
        buffer = self.from_client
        while end := framing.find_message_end(buffer, self._client_offset, framing.CLIENT_KINDS):
            start = self._client_offset
            kind = buffer[start]
            if self._is_in_flight or self.request:
                if kind != _PASSWORD and not (self._is_relaying_copy and kind in _COPY_IN_KINDS):
                    break
                self.to_server += self._pop_client_bytes(end)
                continue
            if self._copy and kind != _TERMINATE:
                if not self._read_copy_message(self._copy, kind, end):
                    break
            elif kind not in _STANDALONE_KINDS:
                check_size(end, "batch of Postgres messages")
                self._client_offset = end
                self._read_batch_message(kind, bytes(buffer[start + 5 : end]))
            elif start:
                self._end_batch(None)
            elif kind == _TERMINATE and self.intercepts_close():
                self._intercept(DisconnectRequest(self._pop_client_bytes(end)))
            else:
                self.to_server += self._pop_client_bytes(end)
            if self.request:
                return True
        return False

    def _pop_client_bytes(self, size: int) -> bytes:
        data = bytes(self.from_client[:size])
        del self.from_client[:size]
        return data

    def _read_copy_message(self, copy: _CopyIn, kind: int, end: int) -> bool:
        """Process the first buffered message. Return False if that needs the next message too."""
        if kind not in (_COPY_DONE, _COPY_FAIL):
            # During COPY the server ignores Sync and Flush, and disconnects on other messages.
            message = self._pop_client_bytes(end)
            if kind == _COPY_DATA:
                copy.data_hash.update(message[5:])
            self.to_server += message
            return True
        if not copy.is_extended:
            data = self._pop_client_bytes(end)
            self._terminator = _QUERY
        elif kind == _COPY_DONE and len(self.from_client) < end + len(_SYNC_MESSAGE):
            return False  # A Sync that follows commits the rows, so it belongs to this point.
        else:
            data = self._pop_unterminated_batch(end)
            self._steps.append(None)
        request = self._session.create_copy_end_request(
            data, copy.calls, copy.data_hash.digest(), self._ends_with_ready()
        )
        self._intercept(request)
        return True

    def _read_batch_message(self, kind: int, body: bytes) -> None:
        batch = self._batch
        name, _, remainder = body.partition(b"\0")
        if kind in _BATCH_TERMINATORS:
            if kind == _QUERY:
                batch.executed.append(BoundStatement(Statement(get_sql(name))))
            elif kind == _FUNCTION:
                batch.executed.append(BoundStatement(Statement(_FUNCTION_CALL_SQL)))
            self._end_batch(kind)
            return
        self._steps.append(self._find_statement(name) if kind == _DESCRIBE else None)
        if kind == _BIND:
            statement = self._statements.get(remainder[: remainder.find(b"\0")])
            batch.bound.append(BoundStatement(statement or Statement(_UNKNOWN_SQL), body))
            _store_by_name(self._portals, name, batch.bound[-1])
        elif kind == _EXECUTE:
            batch.executed.append(
                self._portals.get(name) or BoundStatement(Statement(_UNKNOWN_SQL))
            )
            ends_transaction = batch.executed[-1].statement.sql.ends_transaction
            if ends_transaction and not self.options.uses_version_1_points:
                self._end_batch(None)
        elif kind == _PARSE:
            text, _, parameter_types = remainder.partition(b"\0")
            batch.parsed.append(Statement(get_sql(text), parameter_types))
            _store_by_name(self._statements, name, batch.parsed[-1])
        elif kind == _CLOSE:
            (self._statements if name.startswith(b"S") else self._portals).pop(name[1:], None)

    def _find_statement(self, target: bytes) -> Statement | None:
        """`target` is S and the name of a statement, or P and the name of a portal."""
        if target.startswith(b"S"):
            return self._statements.get(target[1:])
        call = self._portals.get(target[1:])
        return call.statement if call else None

    def _end_batch(self, terminator: int | None) -> None:
        """Intercept or send the messages read so far. `terminator` is None if they have none."""
        batch = self._batch
        if terminator is None:
            batch.data = self._pop_unterminated_batch(self._client_offset)
        else:
            batch.data = self._pop_client_bytes(self._client_offset)
            self._terminator = terminator
        batch.ends_with_sync = self._terminator == _SYNC
        batch.ends_with_client_flush = terminator == _FLUSH
        self._batch = Batch()
        self._client_offset = 0
        self._last_batch = batch
        if self._is_skipping_to_sync:  # After an error the server discards messages until Sync.
            self._steps.clear()
            self._is_in_flight = batch.ends_with_sync
        elif request := self._session.process_batch(batch):
            self._intercept(request)
            return
        else:
            self._is_in_flight = bool(self._steps) or self._ends_with_ready()
        self.to_server += batch.data

    def _pop_unterminated_batch(self, size: int) -> bytes:
        """Return `size` bytes and a terminator, without which the server buffers its reply.

        That is the client's Sync if it follows, and otherwise an added Flush, which has no reply.
        """
        if self.from_client.startswith(_SYNC_MESSAGE, size):
            self._terminator = _SYNC
            return self._pop_client_bytes(size + len(_SYNC_MESSAGE))
        self._terminator = _FLUSH
        return self._pop_client_bytes(size) + _FLUSH_MESSAGE

    def _ends_with_ready(self) -> bool:
        return self._terminator != _FLUSH

    def _read_server(self) -> bool:
        """Return True if a reply was intercepted."""
        buffer = self.from_server
        while end := framing.find_message_end(buffer, self._server_offset, framing.SERVER_KINDS):
            start = self._server_offset
            kind = buffer[start]
            if self._copy and kind not in _ASYNCHRONOUS_KINDS:
                # An error in the data can arrive before or after the client ends the COPY. It is
                # delayed until then, so that it is always the reply to that point.
                break
            if self._is_in_flight and self.request and (injection := self.request.injection):
                buffer[start:end] = message = injection.rewrite_message(bytes(buffer[start:end]))
                if not message:
                    continue
                end = start + len(message)
            self._server_offset = end
            if kind != _ROW and self._is_in_flight and self._process_reply(kind, start + 5, end):
                self._is_in_flight = False
                if self.request:
                    self.request.reply_bytes = bytes(buffer[:end])
                    self.request.stage = Stage.REPLY_INTERCEPTED
                    del buffer[:end]
                    self._server_offset = 0
                    return True
            if (
                not (self.request and self._is_in_flight)
                or end > _MAX_INTERCEPTED_BYTES
                or kind in _COPY_OUT_KINDS
                or (kind in _ASYNCHRONOUS_KINDS and not start)
            ):
                self._pass_to_client(end)
        return False

    def _pass_to_client(self, size: int) -> None:
        self.to_client += self.from_server[:size]
        del self.from_server[:size]
        self._server_offset = 0

    def _process_reply(self, kind: int, start: int, end: int) -> bool:
        """Process the message whose body is at `start:end`. Return True if it ends the reply."""
        if kind == _READY:
            self._steps.clear()
            self._is_skipping_to_sync = False
            self._is_relaying_copy = False
            self._session.on_ready(bytes(self.from_server[start:end]))
            return True
        if kind == _COPY_IN and not self.options.uses_version_1_points:
            self._steps.clear()
            self._copy = _CopyIn(self._last_batch.executed, is_extended=self._terminator != _QUERY)
            return True
        if kind in (_COPY_IN, _COPY_BOTH):
            self._is_relaying_copy = True
            self._terminator = _SYNC  # The reply now lasts until ReadyForQuery.
        elif kind == _KEY:
            self.backend_pid = int.from_bytes(self.from_server[start : start + 4])
        if not self._steps:
            return False
        if kind == _ERROR:
            self._steps.clear()
            self._is_skipping_to_sync = True
            return self._terminator != _SYNC
        if kind == _PARAMETERS and (statement := self._steps[0]):
            statement.parameter_types = bytes(self.from_server[start:end])
        elif (
            kind in _STEP_TERMINATORS and (statement := self._steps.popleft()) and kind == _COLUMNS
        ):
            statement.columns = bytes(self.from_server[start:end])
        return not self._steps and not self._ends_with_ready()


def _store_by_name[Value](values: dict[bytes, Value], name: bytes, value: Value) -> None:
    """Evict the oldest named entry when full: DEALLOCATE and COMMIT drop names without a Close."""
    values[name] = value
    if len(values) > _MAX_NAME_COUNT:
        del values[next(filter(None, values))]
