"""Reads the schema and the rows of a SQLite file, for a comparison of final states."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ninelives.harness.model.state_dump import StateDump

_LIST_OBJECTS = r"""
    SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite\_%' ESCAPE '\'"""
_LIST_TABLES = r"""
    SELECT name, sql FROM sqlite_master
    WHERE type = 'table' AND rootpage AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"""
_LIST_KEY_COLUMNS = "SELECT name, upper(type) FROM pragma_table_info(?) WHERE pk"
_LIST_UNIQUE_INDEXES = "SELECT 1 FROM pragma_index_list(?) WHERE \"unique\" AND origin <> 'pk'"
_LIST_FOREIGN_KEYS = 'SELECT "from", lower("table"), "to" FROM pragma_foreign_key_list(?)'


def dump_database(path: Path) -> StateDump:
    dump = StateDump()
    with closing(sqlite3.connect(path)) as connection:
        connection.text_factory = lambda text: text.decode(errors="backslashreplace")
        for kind, name, definition in connection.execute(_LIST_OBJECTS):
            dump.add_record("schema", "", [kind, name, definition])
        for pragma in ("user_version", "application_id"):  # Migrations keep their progress there.
            if value := connection.execute(f"PRAGMA {pragma}").fetchone()[0]:
                dump.add_record("schema", "", [pragma, value])
        serial_columns = dict(_iter_serial_columns(connection))
        for table, _ in connection.execute(_LIST_TABLES).fetchall():
            collection = f"table {table}"
            rows = connection.execute(f"SELECT * FROM {_quote_name(table)}")
            columns = [description[0] for description in rows.description]
            for row in rows:
                dump.add_record(collection, "", dict(zip(columns, row, strict=True)))
            if len(keys := connection.execute(_LIST_KEY_COLUMNS, [table]).fetchall()) == 1:
                dump.key_columns[collection] = keys[0][0]
            references = connection.execute(_LIST_FOREIGN_KEYS, [table]).fetchall()
            own_column = (serial_columns.get(table.lower(), ""), table.lower(), None)
            for column, target, target_column in (own_column, *references):
                if target in serial_columns and target_column in (None, serial_columns[target]):
                    dump.sequence_columns[collection, column] = target
    return dump


def read_last_ids(path: Path) -> dict[str, int]:
    """Return the highest id in each table whose ids SQLite generates."""
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT coalesce(max({}), 0) FROM {}"
        return {
            table: connection.execute(query.format(*map(_quote_name, (column, table)))).fetchone()[
                0
            ]
            for table, column in _iter_serial_columns(connection)
        }


def _iter_serial_columns(connection: sqlite3.Connection) -> Iterator[tuple[str, str]]:
    """A rollback leaves no gap in SQLite's ids. AUTOINCREMENT after a delete can, and so can a
    REPLACE on another unique key. Any other id may be the application's own, and is compared."""
    for table, definition in connection.execute(_LIST_TABLES).fetchall():
        keys = connection.execute(_LIST_KEY_COLUMNS, [table]).fetchall()
        has_other_key = connection.execute(_LIST_UNIQUE_INDEXES, [table]).fetchall()
        is_rowid = len(keys) == 1 and keys[0][1] == "INTEGER"
        if is_rowid and (has_other_key or "AUTOINCREMENT" in definition.upper()):
            yield table.lower(), keys[0][0]


def _quote_name(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
