"""Formats SQL for labels.

Stored schedules name points by label, so this output is a stored format: it must not change, even
where it differs from the server's reading (it finds writes in function bodies, and ends a nested
comment early). It is textual for that reason. It never removes a point; `sql_parser` decides what
may pass without one.
"""

import re

_MAX_LABEL_SOURCE_BYTES = 8192  # A label shows only the start of a statement.

_TOKEN = re.compile(
    rb"""(?P<space>(?:\s+|--[^\n]*|/\*.*?(?:\*/|\Z))+)
    | (?P<end>;)
    | [eE]'(?:[^'\\]+|\\.|'')*+'? | '[^']*'? | "[^"]*"?
    | (?P<tag>\$(?:[A-Za-z_]\w*)?\$).*?(?:(?P=tag)|\Z)
    | \w[\w$]* | .""",
    re.DOTALL | re.VERBOSE,
)
_AUXILIARY = re.compile(
    rb"""(?:BEGIN|START|SAVEPOINT|RELEASE|DEALLOCATE|SHOW|RESET|UNLISTEN)\b
    | SET\ (?!CONSTRAINTS) | PREPARE\ (?!TRANSACTION) | CLOSE\ ALL$
    | SELECT(?:,?\ (?:1|(?:pg_catalog\.)?(?:version|current_schema|current_setting|set_config)
        \([^()]*\))(?:\ AS\ \w+)?)+$""",
    re.IGNORECASE | re.VERBOSE,
)
_TYPE_CATALOG = re.compile(rb"\b(?:FROM|JOIN) (?:pg_catalog\.)?pg_(?:type|range)\b", re.IGNORECASE)
_QUERY = re.compile(rb"(?:SELECT|WITH)\b", re.IGNORECASE)
_WRITE = re.compile(
    rb"\b(?:INSERT INTO|(?<!FOR )(?<!KEY )(?<!DO )UPDATE|DELETE FROM|MERGE INTO) (?:ONLY )?[^\s(]+",
    re.IGNORECASE,
)
_TRANSACTION_END = re.compile(
    rb"(?:COMMIT|END|ROLLBACK|ABORT)(?: WORK| TRANSACTION)?", re.IGNORECASE
)
_WITH = re.compile(rb"WITH (?:RECURSIVE )?[^\s(]+", re.IGNORECASE)
_COLUMNS = re.compile(rb"(SELECT|RETURNING) [^()]{40,}?(?= FROM |$)", re.IGNORECASE)


def normalize_statements(sql: bytes) -> tuple[bytes, ...]:
    """Return each statement on one line, without comments."""
    token_lists: list[list[bytes]] = [[]]
    for match in _TOKEN.finditer(sql):
        if match["end"]:
            token_lists.append([])
        else:
            token_lists[-1].append(b" " if match["space"] else match[0])
    return tuple(statement for tokens in token_lists if (statement := b"".join(tokens).strip()))


def is_auxiliary(statement: bytes) -> bool:
    """Return True if a label omits `statement` whenever it can name another one."""
    if _AUXILIARY.match(statement):
        return True
    is_type_query = _QUERY.match(statement) and _TYPE_CATALOG.search(statement)
    return bool(is_type_query) and not find_writes(statement)


def find_writes(statement: bytes) -> list[bytes]:
    """Return the verb and table of each write in the text, such as `UPDATE accounts`."""
    return _WRITE.findall(statement)


def has_transaction_suffix(statement: bytes) -> bool:
    """Return True if the label of `statement` also names the transaction that it ends."""
    return bool(_TRANSACTION_END.fullmatch(statement))


def abbreviate_statement(statement: bytes) -> bytes:
    """Remove the long parts that would push the table name out of a label."""
    if (prefix := _WITH.match(statement)) and (writes := find_writes(statement)):
        return prefix[0] + b" ... " + b", ".join(dict.fromkeys(writes))
    text = b" ".join(statement[:_MAX_LABEL_SOURCE_BYTES].split())
    return _COLUMNS.sub(rb"\1 ...", text.replace(b"( ", b"(").replace(b" )", b")"))
