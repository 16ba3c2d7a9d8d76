"""Reads a Postgres database, for a failure report or a comparison of final states."""

from collections.abc import Iterator
from contextlib import suppress

import psycopg
from psycopg.sql import SQL, Identifier

from ninelives.harness.model.state_dump import StateDump, StateRecord
from ninelives.harness.services.postgres.session import Session

# Text inside bytea stays readable, and a lock that a stuck worker holds cannot block the report.
_SESSION_OPTIONS = "-c bytea_output=escape -c lock_timeout=2s"
_LIST_TABLES = """
    SELECT schemaname, tablename FROM pg_tables
    WHERE schemaname NOT IN ('pg_catalog', 'information_schema') ORDER BY 1, 2"""
_SELECT_ROWS = SQL("SELECT jsonb_strip_nulls(to_jsonb(t.*))::text FROM {} t LIMIT {}")
_DUMP_SETTINGS = "SET bytea_output = escape; SET extra_float_digits = 3; SET TimeZone = UTC"
_SCHEMAS = """
    SELECT oid FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
      AND (%(schema)s::text IS NULL OR nspname = %(schema)s)"""
# The oid bounds skip the system's own objects through an index.
_LIST_DEFINITIONS = f"""
    WITH schemas AS ({_SCHEMAS}), relations AS (
      SELECT * FROM pg_class WHERE oid >= 16384 AND relnamespace IN (TABLE schemas))
    SELECT concat_ws(' ', (pg_identify_object('pg_class'::regclass, oid, 0)).type, oid::regclass,
        CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(oid) END,
        pg_get_expr(relpartbound, oid), CASE WHEN NOT relispopulated THEN 'WITH NO DATA' END,
        CASE WHEN relrowsecurity THEN 'ROW SECURITY' END,
        CASE WHEN relforcerowsecurity THEN 'FORCED' END, 'OWNER', relowner::regrole, relacl)
    FROM relations WHERE relkind NOT IN ('i', 'I')
    UNION ALL SELECT concat_ws(' ', 'schema', nspname, nspacl)
    FROM pg_namespace WHERE oid IN (TABLE schemas) AND nspname NOT IN ('public', %(namespace)s)
    UNION ALL SELECT concat_ws(' ', 'policy', polname, polrelid::regclass, polcmd,
        polroles::regrole[], pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
    FROM pg_policy WHERE polrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT concat_ws(' ', 'domain', oid::regtype, format_type(typbasetype, typtypmod))
    FROM pg_type WHERE oid >= 16384 AND typtype = 'd' AND typnamespace IN (TABLE schemas)
    UNION ALL SELECT concat_ws(' ', 'column', attrelid::regclass, attname,
        format_type(atttypid, atttypmod), CASE WHEN attnotnull THEN 'NOT NULL' END,
        'DEFAULT ' || pg_get_expr(adbin, adrelid), attacl)
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid >= 16384 AND attnum > 0 AND NOT attisdropped
      AND attrelid IN (SELECT oid FROM relations WHERE relkind IN ('r', 'p'))
    UNION ALL SELECT concat(
      pg_get_indexdef(indexrelid), CASE WHEN NOT indisvalid THEN ' INVALID' END)
    FROM pg_index WHERE indexrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT concat_ws(' ', 'constraint', conrelid::regclass, pg_get_constraintdef(oid))
    FROM pg_constraint WHERE connamespace IN (TABLE schemas)
    UNION ALL SELECT concat_ws(' ', pg_get_triggerdef(oid), nullif(tgenabled, 'O'))
    FROM pg_trigger WHERE NOT tgisinternal AND tgrelid IN (SELECT oid FROM relations)
    UNION ALL SELECT concat_ws(' ', 'function', oid::regprocedure, md5(prosrc), proacl)
    FROM pg_proc WHERE oid >= 16384 AND pronamespace IN (TABLE schemas)
    UNION ALL SELECT concat_ws(' ', 'enum value', enumtypid::regtype, enumlabel)
    FROM pg_enum JOIN pg_type ON pg_type.oid = enumtypid WHERE typnamespace IN (TABLE schemas)
    UNION ALL SELECT 'prepared transaction' FROM pg_prepared_xacts
    WHERE database = current_database() AND %(schema)s::text IS NULL"""
# A sequence fills an identity column or a column's default. A foreign key to that has its values.
_LIST_DUMPED_TABLES = f"""
    WITH RECURSIVE serials (table_oid, number, sequence_oid) AS (
      SELECT refobjid, refobjsubid, objid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
      WHERE classid = 'pg_class'::regclass AND deptype = 'i'
      UNION SELECT adrelid, adnum, seqrelid FROM pg_attrdef
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
        JOIN pg_sequence ON seqrelid = refobjid
      UNION SELECT conrelid, conkey[array_position(confkey, number::int2)], sequence_oid
      FROM serials JOIN pg_constraint ON confrelid = table_oid AND number = ANY(confkey))
    SELECT nspname, relname,
      CASE WHEN nspname IN ('public', %(namespace)s) THEN relname
           ELSE nspname || '.' || relname END,
      (SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
       WHERE conrelid = pg_class.oid AND contype = 'p' AND conkey = ARRAY[attnum]),
      (SELECT json_object_agg(attname, sequence_oid::regclass::text) FROM serials
         JOIN pg_attribute ON (attrelid, attnum) = (table_oid, number)
       WHERE table_oid = pg_class.oid)
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relkind IN ('r', 'm') AND relispopulated AND relnamespace IN ({_SCHEMAS})"""
_SELECT_ALL_ROWS = SQL("SELECT {}, to_jsonb(t.*)::text FROM ONLY {} AS t")
_LIST_OTHER_DATABASES = """
    SELECT datname FROM pg_database
    WHERE oid >= 16384 AND datallowconn AND datname <> current_database()"""
_READ_LAST_IDS = f"""
    SELECT seqrelid::regclass::text, coalesce(pg_sequence_last_value(seqrelid), seqstart - 1)
    FROM pg_sequence JOIN pg_class ON pg_class.oid = seqrelid WHERE relnamespace IN ({_SCHEMAS})"""


def dump_rows(url: str, max_count: int) -> Iterator[str]:
    """Yield up to `max_count` lines of the form `TABLE JSON` for each table."""
    with psycopg.connect(url, autocommit=True, options=_SESSION_OPTIONS) as connection:
        for schema, table in connection.execute(_LIST_TABLES).fetchall():
            query = _SELECT_ROWS.format(Identifier(schema, table), max_count)
            for (row,) in connection.execute(query):
                yield f"{table} {row}"


def dump_database(session: Session, schema: str | None, namespace: str) -> StateDump:
    """Read `schema`, or if it is None, the whole database. `namespace` is left out of names."""
    dump = StateDump()
    session.execute(_DUMP_SETTINGS)
    parameters = {"schema": schema, "namespace": namespace}
    for (definition,) in session.execute(_LIST_DEFINITIONS, parameters):
        dump.add_record("schema", "", definition)
    tables = session.execute(_LIST_DUMPED_TABLES, parameters).fetchall()
    queries = []
    for table_schema, table, name, key_column, sequences in tables:
        collection = f"table {name}"
        queries.append(_SELECT_ALL_ROWS.format(collection, Identifier(table_schema, table)))
        if key_column:
            dump.key_columns[collection] = key_column
        for column, sequence in (sequences or {}).items():
            dump.sequence_columns[collection, column] = sequence
    if queries:
        rows = session.execute(SQL(" UNION ALL ").join(queries))
        dump.records += (StateRecord(collection, "", row) for collection, row in rows)
    return dump


def list_other_databases(session: Session) -> list[str]:
    return [name for (name,) in session.execute(_LIST_OTHER_DATABASES)]


def read_last_ids(session: Session, schema: str | None) -> dict[str, int]:
    """Return the latest value of each sequence."""
    return dict(session.execute(_READ_LAST_IDS, {"schema": schema}).fetchall())


def advance_sequence(session: Session, name: str, count: int) -> None:
    with suppress(psycopg.errors.SequenceGeneratorLimitExceeded):
        session.execute("SELECT count(nextval(%s)) FROM generate_series(1, %s)", [name, count])
