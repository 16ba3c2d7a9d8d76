"""Classifies SQL statements by their parse tree, with the parser of Postgres itself (pglast).

Text that cannot be parsed is classified as a statement that may have any effect.
"""

# ruff: noqa: SIM905 (As list literals, the name lists below take one line for each name.)

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import msgspec

# The parser serializes its tree recursively, in C, and `1+1+...` nests once every two bytes. This
# length keeps the deepest tree within the stack, and a parse within a few milliseconds.
MAX_PARSED_BYTES = 32 << 10

type _Fields = dict[str, Any]


class StatementKind(Enum):
    BEGIN = auto()
    END = auto()
    """COMMIT, ROLLBACK, their synonyms and their two-phase forms."""
    SESSION = auto()
    """Reads or changes only the state of its own session, such as SET or DEALLOCATE."""
    CONSTANT_READ = auto()
    TYPE_CATALOG_READ = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class ParsedStatement:
    text: bytes
    kind: StatementKind = StatementKind.OTHER
    may_write: bool = False
    has_hidden_effect: bool = False
    takes_snapshot: bool = False
    """True only if it is certain to fix the snapshot of a REPEATABLE READ transaction."""
    chains_transaction: bool = False
    node_type: str = ""
    """That of its parse tree, or the kind of a transaction statement. Empty if it is unparsed."""
    nested_node_types: frozenset[str] = frozenset()
    unknown_functions: frozenset[str] = frozenset()
    """Those that it calls and that are not known to be read-only."""


_TRANSACTION_KINDS = {
    "TRANS_STMT_BEGIN": StatementKind.BEGIN,
    "TRANS_STMT_START": StatementKind.BEGIN,
    "TRANS_STMT_SAVEPOINT": StatementKind.SESSION,
    "TRANS_STMT_RELEASE": StatementKind.SESSION,
    "TRANS_STMT_COMMIT": StatementKind.END,
    "TRANS_STMT_ROLLBACK": StatementKind.END,
    "TRANS_STMT_PREPARE": StatementKind.END,
    "TRANS_STMT_COMMIT_PREPARED": StatementKind.END,
    "TRANS_STMT_ROLLBACK_PREPARED": StatementKind.END,
}
# The exceptions in the server's PlannedStmtRequiresSnapshot().
_STATEMENTS_WITHOUT_SNAPSHOT = frozenset(
    "TransactionStmt LockStmt VariableSetStmt VariableShowStmt ConstraintsSetStmt FetchStmt "
    "ListenStmt NotifyStmt UnlistenStmt CheckPointStmt".split()
)
_WRITE_NODES = frozenset(
    "InsertStmt UpdateStmt DeleteStmt MergeStmt LockingClause intoClause".split()
)
_HIDDEN_EFFECT_STATEMENTS = frozenset(
    "ListenStmt UnlistenStmt NotifyStmt DiscardStmt AlterSystemStmt".split()
)
_HIDDEN_EFFECT_FUNCTIONS = frozenset(
    "pg_notify pg_terminate_backend pg_cancel_backend pg_reload_conf pg_export_snapshot "
    "pg_stat_reset pg_logical_emit_message pg_create_logical_replication_slot "
    "pg_create_physical_replication_slot pg_drop_replication_slot pg_replication_slot_advance "
    "pg_logical_slot_get_changes pg_logical_slot_get_binary_changes lo_export "
    "dblink dblink_exec dblink_send_query".split()
)
_READ_ONLY_FUNCTIONS = frozenset(
    "count sum min max avg bool_and bool_or array_agg string_agg json_agg jsonb_agg row_number "
    "abs length lower upper unnest generate_series now to_json to_jsonb "
    "version current_schema current_schemas current_setting format_type to_regtype".split()
)
_TYPE_CATALOGS = frozenset(("pg_type", "pg_range", "pg_namespace"))


def parse_statements(sql: bytes) -> tuple[ParsedStatement, ...]:
    if (raw_statements := parse_tree(sql)) is None:
        return (ParsedStatement(sql, may_write=True, has_hidden_effect=True),)
    statements = []
    for raw_statement in raw_statements:
        start = raw_statement.get("stmt_location", 0)
        end = start + raw_statement.get("stmt_len", len(sql))
        statements.append(_classify_statement(sql[start:end], raw_statement["stmt"]))
    return tuple(statements)


def parse_tree(sql: bytes) -> list[_Fields] | None:
    if len(sql) > MAX_PARSED_BYTES:
        return None
    from pglast import parser  # The import takes 30 ms, which a run on Redis does not need.
    from pglast.error import Error

    try:
        tree: _Fields = msgspec.json.decode(parser.parse_sql_json(sql.decode()))
    except Error, UnicodeError, RecursionError, msgspec.DecodeError:
        return None
    return list(tree.get("stmts", ()))


def _classify_statement(text: bytes, tree: _Fields) -> ParsedStatement:
    [(node_type, fields)] = tree.items()
    nodes = list(iter_nodes(tree))
    functions = {_get_function_name(node) for name, node in nodes if name == "FuncCall"}
    if node_type == "TransactionStmt":
        kind = _TRANSACTION_KINDS.get(fields["kind"], StatementKind.OTHER)
        may_write = "gid" in fields
    elif node_type == "SelectStmt":
        has_write_node = any(name in _WRITE_NODES for name, _ in nodes)
        may_write = has_write_node or not functions <= _READ_ONLY_FUNCTIONS
        kind = StatementKind.OTHER if may_write else _classify_read(nodes)
    else:
        may_write = not _is_session_statement(node_type, fields)
        kind = StatementKind.OTHER if may_write else StatementKind.SESSION
    return ParsedStatement(
        text,
        kind,
        may_write=may_write,
        has_hidden_effect=_has_hidden_effect(text, node_type, functions),
        takes_snapshot=node_type not in _STATEMENTS_WITHOUT_SNAPSHOT,
        chains_transaction=fields.get("chain", False),
        node_type=fields["kind"] if node_type == "TransactionStmt" else node_type,
        nested_node_types=frozenset(name for name, _ in nodes),
        unknown_functions=frozenset(functions - _READ_ONLY_FUNCTIONS),
    )


def iter_nodes(tree: _Fields) -> Iterator[tuple[str, _Fields]]:
    """Yield each object in `tree` with its key, which is a node type or a field name."""
    stack = [tree]
    while stack:
        for name, value in stack.pop().items():
            if type(value) is dict:
                yield name, value
                stack.append(value)
            elif type(value) is list:
                stack += [item for item in value if type(item) is dict]


def _get_function_name(call: _Fields) -> str:
    return ".".join(part["String"]["sval"] for part in call["funcname"]).removeprefix("pg_catalog.")


def _classify_read(nodes: list[tuple[str, _Fields]]) -> StatementKind:
    relations = [node for name, node in nodes if name == "RangeVar"]
    if not relations:
        return StatementKind.CONSTANT_READ
    return (
        StatementKind.TYPE_CATALOG_READ
        if all(map(_is_type_catalog, relations))
        else StatementKind.OTHER
    )


def _is_type_catalog(relation: _Fields) -> bool:
    schema = relation.get("schemaname", "pg_catalog")
    return schema == "pg_catalog" and relation["relname"] in _TYPE_CATALOGS


def _is_session_statement(node_type: str, fields: _Fields) -> bool:
    if node_type == "VariableSetStmt":
        return fields.get("name") != "TRANSACTION SNAPSHOT"
    return node_type in ("VariableShowStmt", "PrepareStmt", "DeallocateStmt", "ClosePortalStmt")


def _has_hidden_effect(text: bytes, node_type: str, functions: set[str]) -> bool:
    if node_type == "DoStmt":
        # The body is a string in another language, so a mention counts as a call.
        body = text.decode().lower()
        return any(name in body for name in ("listen", "notify", *_HIDDEN_EFFECT_FUNCTIONS))
    return node_type in _HIDDEN_EFFECT_STATEMENTS or bool(functions & _HIDDEN_EFFECT_FUNCTIONS)
