"""The backend on Postgres: one statement per call, over a (key, timestamp) primary key.

A row lock cannot cover an absent key, so writers lock the clock's row instead. They hold that lock
only within one statement, never across a round trip. Readers take no lock.

If the lock were held until the commit is on disk, writers could not share a WAL flush. So a change
that only adds versions at a new clock value commits asynchronously, and then stores that value as a
*mark* in a synchronous commit, whose flush covers all earlier commits. Readers see nothing above
the highest mark, so they never see a write that a crash could undo. Writers check their conditions
against all versions, including those above the mark.
"""

from collections.abc import Iterable, Sequence

from psycopg.errors import UndefinedFunction, UndefinedTable

from ninelives.engines.connections.postgres import ENGINE_SETTINGS, Postgres, Rows
from ninelives.engines.mvcc import wire
from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.codec import encode_ts

# Clock values use the mark rows round-robin, so this many writers can wait for one flush.
_MARK_COUNT = 8
# The 1 in each name is the storage format version.
_SCHEMA_STATEMENTS = (
    """CREATE TABLE IF NOT EXISTS mvcc1_versions
        (key bytea, ts bytea, value bytea, PRIMARY KEY (key, ts))""",
    "CREATE TABLE IF NOT EXISTS mvcc1_intents (key bytea PRIMARY KEY, record bytea NOT NULL)",
    # Each update leaves a dead row that scans must skip until the page is pruned. A low fillfactor
    # makes that happen sooner.
    """CREATE TABLE IF NOT EXISTS mvcc1_clock (id int PRIMARY KEY, ts bytea NOT NULL)
        WITH (fillfactor = 10)""",
    """CREATE TABLE IF NOT EXISTS mvcc1_marks (slot int PRIMARY KEY, ts bytea NOT NULL)
        WITH (fillfactor = 20)""",
    "INSERT INTO mvcc1_clock VALUES (1, int8send(0) || int8send(0)) ON CONFLICT DO NOTHING",
    f"""INSERT INTO mvcc1_marks SELECT generate_series(0, {_MARK_COUNT - 1}), ts FROM mvcc1_clock
        WHERE NOT EXISTS (SELECT FROM mvcc1_marks)""",
    # Each array is a flat list of records from `wire`. Set-returning functions are in a select
    # list, because in FROM their rows would first be materialized.
    f"""CREATE OR REPLACE PROCEDURE mvcc1_change(
        expected_clock bytea, floor bytea, tick bool,
        expected bytea[], removals bytea[], versions bytea[], intents bytea[], INOUT applied bytea
    ) LANGUAGE plpgsql AS $$
    DECLARE
        clock bytea;
    BEGIN
        SELECT ts INTO clock FROM mvcc1_clock WHERE id = 1 FOR NO KEY UPDATE;
        IF coalesce(expected_clock, clock) = clock AND NOT EXISTS (
            SELECT FROM (SELECT generate_series(1, cardinality(expected), 3) i) places
            WHERE expected[i + 1] IS DISTINCT FROM (
                    SELECT ts FROM mvcc1_versions WHERE key = expected[i] ORDER BY ts DESC LIMIT 1)
                OR expected[i + 2] IS DISTINCT FROM (
                    SELECT record FROM mvcc1_intents WHERE key = expected[i])
        ) THEN
            clock := greatest(clock, floor);
            IF tick THEN
                FOR i IN REVERSE 15..0 LOOP
                    clock := set_byte(clock, i, (get_byte(clock, i) + 1) % 256);
                    EXIT WHEN get_byte(clock, i) > 0;
                    IF i = 0 THEN RAISE 'the clock has run out of timestamps'; END IF;
                END LOOP;
            END IF;
            UPDATE mvcc1_clock SET ts = clock WHERE id = 1;
            FOR i IN 1..cardinality(removals) BY 2 LOOP
                DELETE FROM mvcc1_versions WHERE key = removals[i] AND ts = removals[i + 1];
            END LOOP;
            INSERT INTO mvcc1_versions
            SELECT versions[i], coalesce(versions[i + 1], clock), versions[i + 2]
            FROM (SELECT generate_series(1, cardinality(versions), 3) i) places
            ON CONFLICT (key, ts) DO UPDATE SET value = excluded.value;
            FOR i IN 1..cardinality(intents) BY 2 LOOP
                IF intents[i + 1] IS NULL THEN
                    DELETE FROM mvcc1_intents WHERE key = intents[i];
                ELSE
                    INSERT INTO mvcc1_intents VALUES (intents[i], intents[i + 1])
                    ON CONFLICT (key) DO UPDATE SET record = excluded.record;
                END IF;
            END LOOP;
            applied := clock;
        END IF;
        -- No mark can hide a removal, an intent or a version with a timestamp of its own (those
        -- come first), so such a change keeps the clock's row until it is on disk.
        IF applied IS NULL OR (removals = '{{}}' AND intents = '{{}}' AND versions[2] IS NULL) THEN
            PERFORM set_config('synchronous_commit', 'off', true);
            COMMIT;
        END IF;
        -- A refusal marks too: its caller must get to see the cause, whose writer may have died.
        UPDATE mvcc1_marks SET ts = clock
        WHERE slot = get_byte(clock, 15) % {_MARK_COUNT} AND ts < clock;
    END $$""",
)
_APPLY = "CALL mvcc1_change($1, $2, $3, $4, $5, $6, $7, NULL)"
_MARK = "(SELECT ts FROM mvcc1_marks ORDER BY ts DESC LIMIT 1)"
_PROBES = f"""{_MARK} mark CROSS JOIN (SELECT unnest($1::bytea[]) AS key,
    unnest($2::bytea[]) AS ts, generate_series(1, cardinality($1::bytea[])) AS place) probe"""
_VISIBLE = "key = probe.key AND ts <= least(probe.ts, mark.ts)"
_LOAD = f"""SELECT mark.ts, found.ts, found.value,
        (SELECT record FROM mvcc1_intents WHERE key = probe.key)
    FROM {_PROBES} LEFT JOIN LATERAL (
        SELECT ts, value FROM mvcc1_versions WHERE {_VISIBLE} ORDER BY ts DESC LIMIT 1
    ) found ON true
    ORDER BY place"""
_TIMESTAMPS = f"""SELECT probe.key, found.ts
    FROM {_PROBES}, LATERAL (
        SELECT ts FROM mvcc1_versions WHERE {_VISIBLE} ORDER BY ts DESC LIMIT $3) found
    ORDER BY place, found.ts DESC LIMIT $3"""
# A skip scan from key to key. DISTINCT would read every version.
_KEYS = f"""WITH RECURSIVE found (key) AS (
        (SELECT key FROM mvcc1_versions WHERE key >= $1 AND key < $2 AND ts <= {_MARK}
            ORDER BY key LIMIT 1)
        UNION ALL
        SELECT next.key FROM found, LATERAL (
            SELECT key FROM mvcc1_versions WHERE key > found.key AND key < $2 AND ts <= {_MARK}
            ORDER BY key LIMIT 1) next)
    (SELECT key FROM found LIMIT $3)
    UNION (SELECT key FROM mvcc1_intents WHERE $4 AND key >= $1 AND key < $2 ORDER BY key LIMIT $3)
    ORDER BY key LIMIT $3"""


class PostgresBackend:
    def __init__(self, url: str, namespace: str) -> None:
        self._connection = Postgres(url, namespace, settings=ENGINE_SETTINGS)

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        # The clock is a column of each row, so at least one probe is needed.
        results = self._execute(_LOAD, _encode_probe_arrays(probes or [(b"", 0)]))
        rows = [
            wire.decode_row(key, *row[1:]) for (key, _), row in zip(probes, results, strict=False)
        ]
        return int.from_bytes(results[0][0]), rows

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        results = self._execute(_TIMESTAMPS, [*_encode_probe_arrays(probes), str(limit)])
        return [(key, int.from_bytes(ts)) for key, ts in results]

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        return [key for (key,) in self._execute(_KEYS, [start, end, str(limit), with_intents])]

    def apply(self, change: Change) -> int | None:
        record_lists = wire.encode_record_lists(change)
        arrays = [
            _encode_array(field for record in records for field in record)
            for records in record_lists
        ]
        clock_arguments = (
            wire.encode_expected_clock(change),
            wire.encode_clock_floor(change),
            bool(change.writes),
        )
        [(clock,)] = self._execute(_APPLY, [*clock_arguments, *arrays])
        return None if clock is None else int.from_bytes(clock)

    def close(self) -> None:
        self._connection.close()

    def _execute(self, sql: str, parameters: Sequence[object]) -> Rows:
        try:
            return self._connection.execute(sql, parameters)
        except UndefinedTable, UndefinedFunction:
            # The schema is created on first use, so later connections skip the DDL.
            self._connection.define(*_SCHEMA_STATEMENTS)
            return self._connection.execute(sql, parameters)


def _encode_array(items: Iterable[bytes | None]) -> str:
    """Return a bytea[] parameter as text, which is several times faster than psycopg's adapter."""
    return "{" + ",".join(["NULL" if item is None else r"\\x" + item.hex() for item in items]) + "}"


def _encode_probe_arrays(probes: Sequence[Probe]) -> list[str]:
    return [
        _encode_array(key for key, _ in probes),
        _encode_array(encode_ts(ts) for _, ts in probes),
    ]
