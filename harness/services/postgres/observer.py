"""Observes a Postgres server without writing to it: state changes, locks and stored deadlines."""

from contextlib import closing, suppress

import psycopg
from psycopg.sql import SQL, Identifier

from ninelives.harness.services.postgres.session import Session
from ninelives.harness.services.postgres.state import read_state

# The query skips the sequences that are locked. It can still queue behind a lock request that is
# itself waiting, or behind a lock on a catalog, and a suspended worker never releases those.
# Under a frozen clock, only a timeout this short passes by itself (MAX_SELF_ADVANCING_NS).
_LOCK_TIMEOUT_MS = 1
# The snapshot changes when a transaction that wrote ends, and a transactionid lock appears at its
# first write. Every read takes the weak lock modes. nextval needs no transaction id.
_VERSION = SQL("""
    WITH locks AS MATERIALIZED (
      SELECT locktype, database, relation, page, tuple, transactionid, classid, objid, objsubid,
             pid, mode, granted
      FROM pg_lock_status()
      WHERE locktype IN ('advisory', 'relation', 'transactionid', 'object', 'tuple')
        AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock', 'SIReadLock')
    )
    SELECT
      concat_ws(' ', pg_postmaster_start_time(), pg_current_snapshot(),
                ARRAY(SELECT locks::text FROM locks ORDER BY 1)),
      ARRAY(
        SELECT (seqrelid, CASE
          WHEN seqrelid IN (SELECT relation FROM locks WHERE granted) THEN NULL
          WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE')
          THEN pg_sequence_last_value(seqrelid) END)
        FROM pg_sequence
        WHERE (SELECT relpersistence <> 't'
                      AND ({schema}::text IS NULL OR relnamespace = to_regnamespace({schema}))
               FROM pg_class WHERE oid = seqrelid)
        ORDER BY seqrelid)::text,
      ARRAY(SELECT pid FROM locks WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock'),
      ARRAY(SELECT datname::text FROM pg_database
            WHERE {all_databases} AND datallowconn AND datconnlimit <> -2
              AND datname NOT IN (current_database(), 'template1') ORDER BY 1)""")
_WRITER_PIDS = """
    SELECT pid FROM pg_lock_status() WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock'"""
# Every transaction locks its own virtualxid, and a SIReadLock outlives its session.
_LOCK_HOLDER_PIDS = """
    SELECT DISTINCT pid FROM pg_lock_status()
    WHERE granted AND locktype <> 'virtualxid' AND mode <> 'SIReadLock'"""
_TIMESTAMP_COLUMNS = """
    SELECT nspname, relname, attname
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
      JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE atttypid IN ('timestamptz'::regtype, 'timestamp'::regtype) AND NOT attisdropped
      AND relkind = 'r' AND relpersistence <> 't' AND attrelid >= 16384
      AND (%(schema)s::text IS NULL OR nspname = %(schema)s)"""
# The limit bounds the cost of a table full of scheduled rows.
_FUTURE_VALUES = SQL("""
    SELECT DISTINCT {column}::text, extract(epoch FROM {column} - clock_timestamp()) * 1000
    FROM {table} WHERE {column} > clock_timestamp() AND isfinite({column}) LIMIT 1000""")


class PostgresObserver:
    def __init__(self, url: str, schema: str | None = None, all_databases: bool = False) -> None:
        """Read the sequences of `schema`, or if it is None, of the database in `url`."""
        self._url = url
        self._schema = schema
        self._session = Session(url, _LOCK_TIMEOUT_MS)
        self._query = _VERSION.format(schema=schema, all_databases=all_databases).as_string()
        self._writer_pids: list[int] | None = None

    def read_version(self) -> object | None:
        self._writer_pids = None
        try:
            [row] = self._session.execute(self._query, prepare=True)
            transactions, sequences, self._writer_pids, other_databases = row
            return transactions, sequences, *map(self._read_sequences, other_databases)
        except psycopg.Error:
            return None

    def read_state(self) -> object | None:
        return read_state(self._session)

    def has_uncommitted_writes(self, pid: object) -> bool:
        if self._writer_pids is None:
            return (pid,) in self._session.execute(_WRITER_PIDS).fetchall()
        return pid in self._writer_pids

    def holds_locks(self, pid: object) -> bool:
        return (pid,) in self._session.execute(_LOCK_HOLDER_PIDS, prepare=True).fetchall()

    def get_deadlines_ms(self) -> dict[bytes, int] | None:
        deadlines = {}
        with suppress(psycopg.Error):
            columns = self._session.execute(_TIMESTAMP_COLUMNS, {"schema": self._schema})
            for schema, table, column in columns.fetchall():
                names = {"table": Identifier(schema, table), "column": Identifier(column)}
                for value, remaining_ms in self._session.execute(_FUTURE_VALUES.format(**names)):
                    deadlines[f"{table} {column} {value}".encode()] = int(remaining_ms)
            return deadlines
        return None

    def close(self) -> None:
        self._session.close()
        self._writer_pids = None

    def _read_sequences(self, database: str) -> object:
        # A connection that stayed open would make a worker's DROP DATABASE fail.
        with closing(Session(self._url, _LOCK_TIMEOUT_MS, database)) as session:
            [(_, sequences, _, _)] = session.execute(self._query)
        return sequences
