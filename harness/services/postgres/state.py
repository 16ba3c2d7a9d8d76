"""Reads the committed rows and sequences of a database, so that two states can be compared."""

import psycopg
from psycopg.sql import SQL, Identifier

from ninelives.harness.services.postgres.session import Session

_MAX_TOTAL_BYTES = 1 << 20  # Reading more at each point would cost more than it saves.
_LIST_RELATIONS = """
    SELECT nspname, relname, relkind = 'S', pg_relation_size(pg_class.oid),
           CASE relkind WHEN 'S' THEN pg_sequence_last_value(pg_class.oid) END
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'm', 'S')
    ORDER BY 1, 2"""
# In physical order, on which a query with no ORDER BY depends.
_DIGEST_ROWS = SQL("(SELECT md5(array_agg(ROW(stored.*)::text)::text) FROM ONLY {} AS stored)")


def read_state(session: Session) -> object | None:
    """Return None if there is too much data, or a worker's lock keeps it from being read."""
    try:
        relations = session.execute(_LIST_RELATIONS, prepare=True).fetchall()
        if sum(size for _, _, _, size, _ in relations) > _MAX_TOTAL_BYTES:
            return None
        tables = [
            (schema, name)
            for schema, name, is_sequence, size, _ in relations
            if size and not is_sequence
        ]
        columns = SQL(", ").join(_DIGEST_ROWS.format(Identifier(*table)) for table in tables)
        [digests] = session.execute(SQL("SELECT {}").format(columns), prepare=False)
    except psycopg.Error:
        return None
    # A schema's name may be the namespace, which differs between servers.
    rows = [(name, digest) for (_, name), digest in zip(tables, digests, strict=True) if digest]
    return rows, [(name, value) for _, name, is_sequence, _, value in relations if is_sequence]
