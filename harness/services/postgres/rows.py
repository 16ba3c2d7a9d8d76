"""Saves the rows and sequences of a private Postgres, and puts back those that a trial changed.

A changed table is emptied down to zero pages and loaded again, and its planner statistics are put
back. Otherwise dead rows would change the order of an unordered query from one trial to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import psycopg
from psycopg.sql import SQL, Identifier

from ninelives.harness.services.postgres.session import Session

# Copying the data directory is faster than loading a larger table.
_MAX_TABLE_BYTES = 4 << 20
_USER_RELATIONS = """
    pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid >= 16384 AND relpersistence <> 't'"""
_LIST_RELATIONS = f"""
    SELECT pg_class.oid, nspname, relname, pg_relation_size(pg_class.oid), relkind
    FROM {_USER_RELATIONS} AND relkind = ANY(%s) ORDER BY 1"""
# Rows cannot be restored without side effects, or are in a database that is not watched.
_HAS_OBSTACLE = """
    SELECT FROM pg_trigger WHERE tgenabled IN ('A', 'R')
    UNION ALL SELECT FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
    UNION ALL SELECT FROM pg_database WHERE oid >= 16384
    UNION ALL SELECT FROM pg_subscription
    UNION ALL SELECT FROM pg_prepared_xact()"""
# The replica role fires no trigger and checks no foreign key. The rest makes text exact.
_SESSION_SETTINGS = """
    SET session_replication_role = replica; SET extra_float_digits = 3; SET DateStyle = ISO"""
_READ_STATISTICS = f"""
    SELECT coalesce(json_agg(saved), '[]')::text FROM (
      SELECT pg_class.oid, relpages, reltuples, relallvisible FROM {_USER_RELATIONS}) AS saved"""
_RESTORE_STATISTICS = """
    UPDATE pg_class AS live
    SET relpages = saved.relpages, reltuples = saved.reltuples, relallvisible = saved.relallvisible
    FROM json_to_recordset(%s::json)
      AS saved(oid oid, relpages int, reltuples real, relallvisible int)
    WHERE live.oid = saved.oid AND (live.relpages, live.reltuples, live.relallvisible)
                                <> (saved.relpages, saved.reltuples, saved.relallvisible)"""
_RESTORE_SEQUENCES = """
    SELECT count(setval(oid, value, is_called))
    FROM unnest(%s::oid[], %s::int8[], %s::bool[]) AS saved(oid, value, is_called)"""
_LIST_RESIZED = """
    SELECT oid FROM unnest(%s::oid[], %s::int8[]) AS saved(oid, size)
    WHERE pg_relation_size(oid) <> size"""
# A row that a trial has locked, or has failed to change, has an xmax.
_SELECT_IF_CHANGED = SQL("""
    SELECT {oid}::oid FROM ONLY {name}
    HAVING count(*) <> {row_count}
        OR bool_or(xmax <> '0' OR age(xmin) <= (SELECT age({first_xid}::xid)))""")


class _Table(NamedTuple):
    oid: int
    name: Identifier
    size_bytes: int
    row_count: int
    rows: bytes | None  # In the text format of COPY. None if it cannot be loaded that way.


@dataclass(frozen=True)
class SavedRows:
    _tables: Sequence[_Table]
    _sequences: Sequence[tuple[int, int, bool]]  # The arguments of setval.
    _statistics: str

    @classmethod
    def create(cls, session: Session) -> Self | None:
        """Return None if only a copy of the data directory can restore the database.

        It reloads the tables once, so that they have the layout that `restore` will give them.
        """
        if session.execute(_HAS_OBSTACLE).rowcount:
            return None
        session.execute(_SESSION_SETTINGS)
        tables = [
            table for table in _read_tables(session) if table.size_bytes and table.rows is not None
        ]
        [(statistics,)] = session.execute(_READ_STATISTICS)
        if not _can_reload_tables(session, tables):
            return None
        _reload_tables(session, tables)
        session.execute(_RESTORE_STATISTICS, [statistics])
        return cls(_read_tables(session), _read_sequences(session), statistics)

    def restore(self, session: Session, first_xid: str) -> bool:
        """Undo the writes of transactions from `first_xid` on. Return False if that is impossible.

        The catalogs must be unchanged, and no other session may be in a transaction.
        """
        tables = self._find_changed_tables(session, first_xid)
        if any(table.rows is None for table in tables):
            return False
        session.execute(_SESSION_SETTINGS)
        if not _reload_tables(session, tables):
            return False
        if self._sequences:
            session.execute(_RESTORE_SEQUENCES, list(map(list, zip(*self._sequences, strict=True))))
        session.execute(_RESTORE_STATISTICS, [self._statistics])
        return True

    def _find_changed_tables(self, session: Session, first_xid: str) -> list[_Table]:
        oids = _list_resized(session, {table.oid: table.size_bytes for table in self._tables})
        if queries := [
            _SELECT_IF_CHANGED.format(first_xid=first_xid, **table._asdict())
            for table in self._tables
            if table.size_bytes
        ]:
            rows = session.execute(SQL(" UNION ALL ").join(queries), prepare=False)
            oids.update(oid for (oid,) in rows)
        return [table for table in self._tables if table.oid in oids]


def _read_tables(session: Session) -> list[_Table]:
    tables = []
    for oid, schema, relation, size, kind in session.execute(
        _LIST_RELATIONS, [["r", "m"]]
    ).fetchall():
        name = Identifier(schema, relation)
        row_count = 0
        rows = b"" if kind == "r" and size <= _MAX_TABLE_BYTES else None
        if size:
            [(row_count,)] = session.execute(SQL("SELECT count(*) FROM ONLY {}").format(name))
        if size and rows is not None:
            with session.copy(SQL("COPY {} TO STDOUT").format(name)) as copy:
                rows = b"".join(map(bytes, copy))
        tables.append(_Table(oid, name, size, row_count, rows))
    return tables


def _read_sequences(session: Session) -> list[tuple[int, int, bool]]:
    query = SQL("SELECT {}::oid, last_value, is_called FROM {}")
    return [
        session.execute(query.format(oid, Identifier(schema, name))).fetchall()[0]
        for oid, schema, name, _, _ in session.execute(_LIST_RELATIONS, [["S"]]).fetchall()
    ]


def _can_reload_tables(session: Session, tables: Sequence[_Table]) -> bool:
    """A constraint that is NOT VALID can refuse a row that is already stored."""
    session.execute("BEGIN")
    try:
        _delete_rows(session, tables)
        _load_rows(session, tables)
    except psycopg.Error:
        return False
    finally:
        session.execute("ROLLBACK")
    return True


def _reload_tables(session: Session, tables: Sequence[_Table]) -> bool:
    """Return whether no dead row is left. TRUNCATE would cost a new file for each index."""
    if not tables:
        return True
    _delete_rows(session, tables)
    names = SQL(", ").join(table.name for table in tables)
    session.execute(SQL("VACUUM (INDEX_CLEANUP ON, TRUNCATE ON) {}").format(names))
    is_emptied = not _list_resized(session, {table.oid: 0 for table in tables})
    _load_rows(session, tables)
    return is_emptied


def _delete_rows(session: Session, tables: Sequence[_Table]) -> None:
    statements = (SQL("DELETE FROM ONLY {}").format(table.name) for table in tables)
    session.execute(SQL("; ").join(statements))


def _load_rows(session: Session, tables: Sequence[_Table]) -> None:
    for table in tables:
        if table.rows:
            with session.copy(SQL("COPY {} FROM STDIN").format(table.name)) as copy:
                copy.write(table.rows)


def _list_resized(session: Session, sizes_by_oid: dict[int, int]) -> set[int]:
    rows = session.execute(_LIST_RESIZED, [list(sizes_by_oid), list(sizes_by_oid.values())])
    return {oid for (oid,) in rows}
