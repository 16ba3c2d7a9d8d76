"""The backend on SQLite: one transaction per call, over a (key, timestamp) primary key."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from ninelives.engines.connections.sqlite import Sqlite, SqliteSession
from ninelives.engines.mvcc import wire
from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.codec import encode_ts
from ninelives.engines.mvcc.records import MAX_TS

# The 1 in each name is the storage format version.
_TABLES = (
    """CREATE TABLE IF NOT EXISTS "{ns}mvcc1_versions"
        (key BLOB, ts BLOB, value BLOB, PRIMARY KEY (key, ts)) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS "{ns}mvcc1_intents"
        (key BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS "{ns}mvcc1_clock" (id INTEGER PRIMARY KEY, ts BLOB NOT NULL)""",
)
_CLOCK = 'SELECT ts FROM "{ns}mvcc1_clock"'
_ROW = """SELECT ts, value, (SELECT record FROM "{ns}mvcc1_intents" WHERE key = ?1)
    FROM (SELECT 1) LEFT JOIN (
        SELECT ts, value FROM "{ns}mvcc1_versions"
        WHERE key = ?1 AND ts <= ?2 ORDER BY ts DESC LIMIT 1)"""
_TIMESTAMPS = """SELECT ts FROM "{ns}mvcc1_versions"
    WHERE key = ? AND ts <= ? ORDER BY ts DESC LIMIT ?"""
# A skip scan from key to key. DISTINCT would read every version.
_KEYS = """WITH RECURSIVE found (key) AS (
        SELECT min(key) FROM "{ns}mvcc1_versions" WHERE key >= ?1
        UNION ALL
        SELECT (SELECT min(key) FROM "{ns}mvcc1_versions" WHERE key > found.key)
        FROM found WHERE key < ?2 LIMIT ?3)
    SELECT key FROM found WHERE key < ?2
    UNION SELECT key FROM (
        SELECT key FROM "{ns}mvcc1_intents" WHERE ?4 AND key >= ?1 AND key < ?2
        ORDER BY key LIMIT ?3)
    ORDER BY key LIMIT ?3"""
_REMOVE_VERSION = 'DELETE FROM "{ns}mvcc1_versions" WHERE key = ? AND ts = ?'
_PUT_VERSION = 'REPLACE INTO "{ns}mvcc1_versions" VALUES (?, ?, ?)'
_REMOVE_INTENT = 'DELETE FROM "{ns}mvcc1_intents" WHERE key = ?'
_PUT_INTENT = 'REPLACE INTO "{ns}mvcc1_intents" VALUES (?, ?)'
_PUT_CLOCK = 'REPLACE INTO "{ns}mvcc1_clock" VALUES (1, ?)'


class SqliteBackend:
    """Calls `failpoint` with a name before a write, after each of its statements, and after it.

    SQLite has no network traffic to proxy, so that is how the harness crashes a process mid-write.
    """

    def __init__(
        self, url: str, namespace: str, failpoint: Callable[[str], object] = lambda _: None
    ) -> None:
        self._failpoint = failpoint
        self._connection = Sqlite(url, namespace)
        self._has_schema = False

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        with self._begin_transaction("BEGIN") as session:
            return _read_clock(session), [_read_row(session, key, ts) for key, ts in probes]

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        matches: list[Probe] = []
        with self._begin_transaction("BEGIN") as session:
            for key, ts in probes:
                rows = session.execute(_TIMESTAMPS, (key, encode_ts(ts), limit - len(matches)))
                matches += [(key, int.from_bytes(commit_ts)) for (commit_ts,) in rows]
        return matches

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        with self._begin_transaction("BEGIN") as session:
            return [key for (key,) in session.execute(_KEYS, (start, end, limit, with_intents))]

    def apply(self, change: Change) -> int | None:
        self._failpoint("mvcc.applying")
        with self._begin_transaction("BEGIN IMMEDIATE") as session:
            clock = _read_clock(session)
            if not change.holds(clock, lambda key: _read_row(session, key, MAX_TS)):
                return None
            clock = change.clock_after(clock)
            for statement, parameters in _iter_statements(change, encode_ts(clock)):
                session.execute(statement, parameters)
                self._failpoint("mvcc.written")
        self._failpoint("mvcc.applied")
        return clock

    def close(self) -> None:
        self._connection.close()

    def _begin_transaction(self, begin_statement: str) -> AbstractContextManager[SqliteSession]:
        if not self._has_schema:
            self._connection.define(*_TABLES)
            self._has_schema = True
        return self._connection.transaction(begin_statement)


def _read_clock(session: SqliteSession) -> int:
    rows = session.execute(_CLOCK)
    return int.from_bytes(rows[0][0]) if rows else 0


def _read_row(session: SqliteSession, key: bytes, ts: int) -> Row:
    return wire.decode_row(key, *session.execute(_ROW, (key, encode_ts(ts)))[0])


def _iter_statements(change: Change, clock: bytes) -> Iterator[tuple[str, Sequence[bytes | None]]]:
    for removal in wire.encode_removals(change):
        yield _REMOVE_VERSION, removal
    for key, ts, value in wire.encode_versions(change):
        yield _PUT_VERSION, (key, ts or clock, value)
    for key, record in wire.encode_intents(change):
        yield (_PUT_INTENT, (key, record)) if record else (_REMOVE_INTENT, (key,))
    yield _PUT_CLOCK, (clock,)
