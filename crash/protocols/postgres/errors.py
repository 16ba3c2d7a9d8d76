"""The errors that a Postgres request can get: a serialization failure, a timeout or a full disk.

A guard, which is a DO block, is inserted before the failing statement. The server itself raises its
error, and so aborts the transaction and skips the rest of the batch. The guard also tests what only
the session knows, such as its isolation level. The client sees neither the guard nor its replies.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ninelives.crash.protocols.errors import ErrorInjection
from ninelives.crash.protocols.postgres import framing
from ninelives.crash.protocols.postgres.session import Batch
from ninelives.crash.protocols.postgres.sql_parser import ParsedStatement, StatementKind

SERIALIZATION_FAILURE = "serialization-failure"
TIMEOUT = "timeout"
DISK_FULL = "disk-full"


class _Error(Enum):
    TIMEOUT = auto()
    DISK_FULL = auto()
    CONCURRENT_UPDATE = auto()
    DEPENDENCY_IN_READ = auto()
    DEPENDENCY_IN_WRITE = auto()
    DEPENDENCY_IN_COMMIT = auto()


_DEPENDENCY_FIELDS = (
    "C40001",
    "Mcould not serialize access due to read/write dependencies among transactions",
    "HThe transaction might succeed if retried.",
)
_PIVOT_DETAIL = "DReason code: Canceled on identification as a pivot, during {}."
# Each field of an ErrorResponse starts with its type: code, message, detail or hint.
_ERROR_FIELDS = {
    _Error.TIMEOUT: ("C57014", "Mcanceling statement due to statement timeout"),
    _Error.DISK_FULL: (
        "C53100",
        'Mcould not extend file "base/5/16384": No space left on device',
        "HCheck free disk space.",
    ),
    _Error.CONCURRENT_UPDATE: ("C40001", "Mcould not serialize access due to concurrent update"),
    _Error.DEPENDENCY_IN_READ: (*_DEPENDENCY_FIELDS, _PIVOT_DETAIL.format("conflict out checking")),
    _Error.DEPENDENCY_IN_WRITE: (*_DEPENDENCY_FIELDS, _PIVOT_DETAIL.format("write")),
    _Error.DEPENDENCY_IN_COMMIT: (*_DEPENDENCY_FIELDS, _PIVOT_DETAIL.format("commit attempt")),
}

# The name of the guard's statement, portal and cursor, and the prefix of its error's message.
_NAME = "ninelives_error_reply"
_QUERY_TYPES = frozenset(("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"))
# These act on a row that a concurrent transaction may have changed.
_ROW_CONFLICT_NODES = frozenset(
    ("UpdateStmt", "DeleteStmt", "MergeStmt", "LockingClause", "onConflictClause")
)
_ALLOCATING_NODES = frozenset(
    "InsertStmt UpdateStmt MergeStmt intoClause CreateStmt CreateTableAsStmt IndexStmt "  # noqa: SIM905
    "RefreshMatViewStmt DoStmt CallStmt".split()
)
_IS_SERIALIZABLE = "current_setting('transaction_isolation') = 'serializable'"
_IS_REPEATABLE_READ = "current_setting('transaction_isolation') = 'repeatable read'"
_HAS_SAFE_SNAPSHOT = (
    "current_setting('transaction_read_only')::bool "
    "AND current_setting('transaction_deferrable')::bool"
)
# A function that is not volatile cannot write, and those of Postgres itself write no rows.
_HAS_WRITING_FUNCTION = (
    "EXISTS (SELECT FROM pg_catalog.pg_proc WHERE provolatile = 'v' "
    "AND pronamespace <> 'pg_catalog'::regnamespace "
    "AND proname::text IN (SELECT convert_from(decode(unnest('{{{}}}'::text[]), 'hex'), 'UTF8')))"
)
# Only a transaction that has written can fail at its commit. The commit evaluates the query of a
# cursor WITH HOLD, so this makes the commit itself fail.
_COMMIT_GUARD = (
    f"IF {_IS_SERIALIZABLE} AND txid_current_if_assigned() IS NOT NULL THEN "
    f"EXECUTE $query$DECLARE {_NAME}_cursor CURSOR WITH HOLD FOR "
    f"SELECT ('{_NAME}:{_Error.DEPENDENCY_IN_COMMIT.name}:' || random())::int$query$; END IF;"
)

# The last message of the reply to each of Parse, Bind, Close, Describe and Execute.
_STEP_TERMINATORS = b"123TnCIs"


class _Target(NamedTuple):
    call_index: int  # In `Batch.executed`. One beyond its end for the commit that Sync performs.
    statement_index: int  # In the text of a Query.


def plan_errors(batch: Batch) -> dict[str, ErrorInjection]:
    """Return the errors that `batch` can get, by variant.

    A failure undoes the statements before it, so only the first that can get an error is offered in
    each transaction, and the commit. A later one has its number in its variant, as in "timeout#3".
    """
    messages = list(framing.iter_client_messages(batch.data))
    is_simple = [kind for kind, _ in messages] == [b"Q"]
    if not is_simple and any(kind in b"QF" for kind, _ in messages):
        return {}
    errors: dict[str, ErrorInjection] = {}
    for number, target, variant, guard in _iter_failures(batch):
        name = f"{variant}#{number}" if variant in errors else variant
        text = f"DO $guard$ BEGIN {guard} END $guard$".encode()
        if is_simple:
            errors[name] = _insert_into_query(batch, target, text)
        else:
            errors[name] = _insert_into_pipeline(messages, target, text)
    return errors


def plan_copy_errors(data: bytes) -> dict[str, ErrorInjection]:
    """`data` is the CopyDone or CopyFail that ends COPY FROM STDIN, and its terminator."""
    (kind, _), *terminators = framing.iter_client_messages(data)
    if kind != b"c":
        return {}
    suffix = b"".join(framing.encode_message(*message) for message in terminators)
    return {
        variant: _Failure(framing.encode_message(b"f", _format_marker(error) + b"\0") + suffix)
        for variant, error in ((TIMEOUT, _Error.TIMEOUT), (DISK_FULL, _Error.DISK_FULL))
    }


class _Failure(ErrorInjection):
    def __init__(self, data: bytes, counted_kinds: bytes = b"", hidden: range = range(0)) -> None:
        """`hidden` has the indexes of a guard's replies among the messages of `counted_kinds`."""
        super().__init__()
        self._data = data
        self._counted_kinds = counted_kinds
        self._hidden_indexes = hidden
        self._index = -1

    def start(self) -> bytes:
        return self._data

    def rewrite_message(self, message: bytes) -> bytes:
        if message[0] in self._counted_kinds:
            self._index += 1
            return b"" if self._index in self._hidden_indexes else message
        for error, fields in _ERROR_FIELDS.items() if message.startswith(b"E") else ():
            if _format_marker(error) in message:
                self.on_failure()
                body = "".join(f"{field}\0" for field in ("SERROR", "VERROR", *fields, ""))
                return framing.encode_message(b"E", body.encode())
        return message


def _iter_failures(batch: Batch) -> Iterator[tuple[int, _Target, str, str]]:
    """Yield the number and position of a statement, a variant, and the body of its guard."""
    is_in_block = batch.starts_in_block
    is_aborted = batch.starts_aborted
    offered_variants: set[str] = set()
    statements = [
        (_Target(call_index, statement_index), statement)
        for call_index, call in enumerate(batch.executed)
        for statement_index, statement in enumerate(call.statement.sql.statements)
    ]
    for number, (target, statement) in enumerate(statements, 1):
        if statement.node_type == "TRANS_STMT_COMMIT" and is_in_block and not is_aborted:
            yield number, target, SERIALIZATION_FAILURE, _COMMIT_GUARD
        if statement.kind in (StatementKind.BEGIN, StatementKind.END):
            is_in_block = statement.kind is StatementKind.BEGIN or statement.chains_transaction
        if statement.kind is StatementKind.END or statement.node_type == "TRANS_STMT_ROLLBACK_TO":
            is_aborted = False
            offered_variants.clear()
        elif not is_aborted:
            for variant, guard in _iter_guards(statement, batch.data.startswith(b"Q")):
                if variant not in offered_variants:
                    offered_variants.add(variant)
                    yield number, target, variant, guard
    if batch.ends_with_sync and not (statements or is_in_block):
        yield 1, _Target(len(batch.executed), 0), SERIALIZATION_FAILURE, _COMMIT_GUARD


def _iter_guards(statement: ParsedStatement, is_simple: bool) -> Iterator[tuple[str, str]]:
    # A Query that was not parsed may begin or end a transaction before it fails.
    is_unknown = is_simple and not statement.node_type
    if is_unknown or statement.kind in (StatementKind.BEGIN, StatementKind.SESSION):
        return
    if statement.node_type in _QUERY_TYPES and (guard := _create_serialization_guard(statement)):
        yield SERIALIZATION_FAILURE, guard
    yield TIMEOUT, _create_guard("true", _Error.TIMEOUT)
    if statement.nested_node_types & _ALLOCATING_NODES:
        yield DISK_FULL, _create_guard("true", _Error.DISK_FULL)
    elif statement.node_type in _QUERY_TYPES and statement.unknown_functions:
        yield DISK_FULL, _create_guard(_format_function_condition(statement), _Error.DISK_FULL)


def _create_serialization_guard(statement: ParsedStatement) -> str:
    nodes = statement.nested_node_types
    if nodes & _ROW_CONFLICT_NODES:
        return _create_guard(_IS_REPEATABLE_READ, _Error.CONCURRENT_UPDATE) + _create_guard(
            _IS_SERIALIZABLE, _Error.DEPENDENCY_IN_WRITE
        )
    guard = ""
    if "InsertStmt" in nodes:
        guard = _create_guard(_IS_SERIALIZABLE, _Error.DEPENDENCY_IN_WRITE)
    elif "RangeVar" in nodes and statement.kind is StatementKind.OTHER:
        condition = f"{_IS_SERIALIZABLE} AND NOT ({_HAS_SAFE_SNAPSHOT})"
        guard = _create_guard(condition, _Error.DEPENDENCY_IN_READ)
    if statement.unknown_functions:
        has_snapshot = f"({_IS_REPEATABLE_READ} OR {_IS_SERIALIZABLE})"
        condition = f"{has_snapshot} AND {_format_function_condition(statement)}"
        guard += _create_guard(condition, _Error.CONCURRENT_UPDATE)
    return guard


def _format_function_condition(statement: ParsedStatement) -> str:
    names = (name.rpartition(".")[2] for name in sorted(statement.unknown_functions))
    return _HAS_WRITING_FUNCTION.format(",".join(name.encode().hex() for name in names))


def _create_guard(condition: str, error: _Error) -> str:
    return f"IF {condition} THEN RAISE '{_format_marker(error).decode()}'; END IF;"


def _format_marker(error: _Error) -> bytes:
    return f"{_NAME}:{error.name}:".encode()


def _insert_into_query(batch: Batch, target: _Target, guard: bytes) -> _Failure:
    texts = [statement.text for statement in batch.executed[0].statement.sql.statements]
    index = target.statement_index
    texts.insert(index, guard)
    # A statement may end in a line comment.
    query = framing.encode_message(b"Q", b"\n;".join(texts) + b"\0")
    return _Failure(query, b"C", range(index, index + 1))


def _insert_into_pipeline(
    messages: list[tuple[bytes, bytes]], target: _Target, guard: bytes
) -> _Failure:
    indexes = [index for index, (kind, _) in enumerate(messages) if kind in b"ES"]
    index = indexes[target.call_index]
    name = _NAME.encode() + b"\0"
    # A failure skips the later messages and drops the portal, but would leave the statement.
    guard_messages = [
        (b"P", name + guard + b"\0" + bytes(2)),
        (b"B", name + name + bytes(6)),
        (b"C", b"S" + name),
        (b"E", name + bytes(4)),
        (b"C", b"P" + name),
    ]
    combined = [*messages[:index], *guard_messages, *messages[index:]]
    data = b"".join(framing.encode_message(*message) for message in combined)
    return _Failure(data, _STEP_TERMINATORS, range(index, index + len(guard_messages)))
