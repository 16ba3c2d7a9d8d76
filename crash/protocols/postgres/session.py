"""Decides which batches of Postgres messages are points, from the session's transaction state."""

from dataclasses import dataclass, field

from ninelives.crash.protocols.base import InterceptOptions
from ninelives.crash.protocols.postgres.request import (
    BoundStatement,
    CopyEndRequest,
    ExecuteRequest,
    PostgresRequest,
    PrepareRequest,
    SessionLog,
    Statement,
)
from ninelives.crash.protocols.postgres.sql import Sql
from ninelives.crash.protocols.postgres.sql_parser import ParsedStatement, StatementKind

_MAX_HISTORY_LENGTH = 32  # Bounds the memory of a long transaction, whose label names one write.


@dataclass(slots=True)
class Batch:
    """The client messages that are sent to the server together."""

    data: bytes = b""
    parsed: list[Statement] = field(default_factory=list)
    bound: list[BoundStatement] = field(default_factory=list)
    executed: list[BoundStatement] = field(default_factory=list)
    ends_with_sync: bool = False
    ends_with_client_flush: bool = False
    starts_in_block: bool = False
    starts_aborted: bool = False  # In a failed transaction block.


class SessionState:
    def __init__(self, options: InterceptOptions) -> None:
        self._options = options
        self.log = SessionLog()
        self.has_had_point = False
        self._was_idle = True  # At the last ReadyForQuery.
        self._is_in_block = False  # After the last batch, unless one of its statements fails.
        self._is_aborted = False  # At the last ReadyForQuery.
        self._has_snapshot = False
        self._has_deferred_effect = False
        self._has_unsynced_point = False
        self._has_flushed_history = False
        self._history: tuple[Sql, ...] = ()  # For the label of the point that ends the transaction.

    def on_ready(self, status: bytes) -> None:
        is_idle = status == b"I"
        self._is_aborted = status == b"E"
        self._was_idle = is_idle
        self._is_in_block = not is_idle
        self._has_unsynced_point = False
        self._has_flushed_history = False
        if is_idle:
            self._has_snapshot = False
            self._has_deferred_effect = False
            self._history = ()

    def process_batch(self, batch: Batch) -> PostgresRequest | None:
        """Update the transaction state. Return a request if `batch` is a point."""
        batch.starts_in_block = self._is_in_block
        batch.starts_aborted = self._is_aborted
        has_primary_statement = False
        ends_block = False
        for call in batch.executed:
            sql = call.statement.sql
            has_primary_statement |= sql.has_primary_statement
            self._has_deferred_effect |= sql.has_deferred_effect
            if sql.may_set_isolation:
                self.log.isolation_statements.add(sql.text)
            for boundary in sql.transaction_boundaries:
                self._is_in_block = (
                    boundary.kind is StatementKind.BEGIN or boundary.chains_transaction
                )
                ends_block |= boundary.kind is StatementKind.END

        # Outside a block, Sync commits what earlier batches executed. It is also a point after any
        # Flush of a transaction that began in the same pipeline, because stored schedules name it.
        sync_commits = batch.ends_with_sync and self._has_unsynced_point and not self._is_in_block
        is_sync_point = batch.ends_with_sync and self._has_flushed_history and self._was_idle
        is_point = has_primary_statement or is_sync_point
        if not self._options.uses_version_1_points:
            is_sync_point |= sync_commits
            is_point = is_point or sync_commits or self._executes_visible_statement(batch)
        request: PostgresRequest | None = None
        if is_point:
            ends_transaction = ends_block or sync_commits
            request = ExecuteRequest(
                batch.data,
                batch.executed,
                self._history,
                is_sync_point=is_sync_point,
                is_transaction_end=ends_transaction,
                applies_deferred_effect=ends_transaction and self._has_deferred_effect,
            )
            self._has_unsynced_point = not ends_block
        elif not self._options.uses_version_1_points:
            request = self._create_prepare_request(batch)

        if has_primary_statement and len(self._history) < _MAX_HISTORY_LENGTH:
            calls = batch.executed[:_MAX_HISTORY_LENGTH]
            self._history += tuple([call.statement.sql for call in calls])
        if ends_block:
            self._is_aborted = False
            self._has_snapshot = False
            self._has_deferred_effect = False
            self._has_flushed_history = False
        elif request and self._is_in_block and not self._has_snapshot:
            self._has_snapshot = request.takes_snapshot()
        if batch.ends_with_client_flush and self._history:
            self._has_flushed_history = True
        self.has_had_point |= request is not None
        return request

    def create_copy_end_request(
        self, data: bytes, calls: list[BoundStatement], data_digest: bytes, ends_with_ready: bool
    ) -> PostgresRequest:
        is_transaction_end = ends_with_ready and not self._is_in_block
        return CopyEndRequest(data, calls, data_digest, is_transaction_end)

    def _executes_visible_statement(self, batch: Batch) -> bool:
        return any(
            self._is_visible(statement)
            for call in batch.executed
            for statement in call.statement.sql.statements
        )

    def _is_visible(self, statement: ParsedStatement) -> bool:
        """Return True if the order of `statement` and another session's request may matter."""
        match statement.kind:
            case StatementKind.BEGIN | StatementKind.SESSION:
                return statement.takes_snapshot and self._is_in_block and not self._has_snapshot
            case StatementKind.CONSTANT_READ:
                return self._is_in_block
            case StatementKind.TYPE_CATALOG_READ:  # Drivers load their type maps when they connect.
                return self._is_in_block or self.has_had_point
            case _:
                return True

    def _create_prepare_request(self, batch: Batch) -> PostgresRequest | None:
        """Bind takes the snapshot of a cursor, and Parse that of a REPEATABLE READ transaction."""
        bound = [
            call
            for call in batch.bound
            if call not in batch.executed and call.statement.sql.takes_snapshot
        ]
        if bound:
            return PrepareRequest(batch.data, bound, "BIND")
        if self._is_in_block and not self._has_snapshot:
            parsed = [
                BoundStatement(statement)
                for statement in batch.parsed
                if statement.sql.takes_snapshot
            ]
            if parsed:
                return PrepareRequest(batch.data, parsed, "PREPARE")
        return None
