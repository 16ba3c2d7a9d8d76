"""Returns a database that the run owns to its initial state, and checks that it has succeeded.

The clean-up removes only what most trials create. Everything else is detected by a fingerprint of
the system catalogs, so no list of object types has to be complete.
"""

import time
from typing import Any

from psycopg.sql import SQL, Composed, Identifier

from ninelives.harness.services.postgres.rows import SavedRows
from ninelives.harness.services.postgres.session import Session

# A terminated backend exits within milliseconds, unless it is in an uninterruptible system call.
_TERMINATION_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.0005  # Short, since the wait delays the next trial.
# Each reset leaves dead catalog rows, which slow the next. A VACUUM costs about five resets.
_RESETS_PER_VACUUM = 50
# Idle sessions stay, since a reused worker keeps its connection. Postgres does not show another
# session's channels, so a listener is recognized only if LISTEN was its last statement.
_TERMINATE_SESSIONS = r"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL)
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND CASE
      WHEN datid = (SELECT oid FROM pg_database WHERE datname = current_database())
      THEN state <> 'idle' OR query ~* '(^|;)\s*listen\M'
           OR pid IN (SELECT pid FROM pg_lock_status() WHERE locktype = 'advisory')
      ELSE %s END"""
_ANY_PREPARED = "SELECT FROM pg_prepared_xact()"
_PREPARED_IN_DATABASE = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"
# The locks of one prepared transaction share a virtualtransaction.
_PREPARED_IN_SCHEMA = f"""{_PREPARED_IN_DATABASE} AND EXISTS (
    SELECT FROM pg_locks AS own JOIN pg_locks AS other USING (virtualtransaction)
    WHERE own.transactionid = transaction AND own.mode = 'ExclusiveLock' AND (
      other.relation IN (SELECT oid FROM pg_class WHERE relnamespace = to_regnamespace(%(schema)s))
      OR other.classid = 'pg_namespace'::regclass AND other.objid = to_regnamespace(%(schema)s)))"""
_DROP_SCHEMAS = """
    DO $$ DECLARE name text; BEGIN
      FOR name IN SELECT nspname FROM pg_namespace
                  WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
      LOOP EXECUTE format('DROP SCHEMA %I CASCADE', name); END LOOP;
    END $$"""
_DROP_ROLES = """
    DO $$ DECLARE name text; BEGIN
      FOR name IN SELECT rolname FROM pg_authid WHERE rolname !~ '^pg_' AND rolname <> current_user
      LOOP EXECUTE format('DROP OWNED BY %I; DROP ROLE %I', name, name); END LOOP;
    END $$"""
# 16383 is the last oid that initdb can assign.
_LAST_OID = """
    SELECT greatest(16383, max(objid), (SELECT max(oid) FROM pg_namespace)) FROM pg_depend"""
_DROP_NEW_OBJECTS = """
    DO $$ DECLARE command text; BEGIN
      FOREACH command IN ARRAY ARRAY(
        SELECT format('DROP SCHEMA %I CASCADE', nspname) FROM pg_namespace
        WHERE oid > {last_oid} AND nspname !~ '^pg_'
        UNION ALL SELECT format('DROP %s IF EXISTS %s CASCADE', type, identity)
        FROM pg_depend, pg_identify_object(classid, objid, 0)
        WHERE refclassid = 'pg_namespace'::regclass AND objid > {last_oid}
          AND refobjid <= {last_oid} AND NOT pg_is_other_temp_schema(refobjid))
      LOOP EXECUTE command; END LOOP;
    END $$"""
# The owner and the grants of `public` depend on the server's version.
_DESCRIBE_PUBLIC_SCHEMA = """
    SELECT concat_ws('; ',
      format('CREATE SCHEMA public AUTHORIZATION %s', nspowner::regrole),
      format('COMMENT ON SCHEMA public IS %L', obj_description(oid, 'pg_namespace')),
      (SELECT string_agg(format('GRANT %s ON SCHEMA public TO PUBLIC', privilege_type), '; ')
       FROM aclexplode(nspacl) WHERE grantee = 0))
    FROM pg_namespace WHERE nspname = 'public'"""
_LIST_CATALOGS = """
    SELECT relname, relisshared FROM pg_class
    WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r'
      AND has_table_privilege(oid, 'SELECT')
    ORDER BY relname"""
_NEXT_XID = "SELECT pg_snapshot_xmax(pg_current_snapshot())::xid::text"
# These exclude the schemas that the clean-up recreates, and the empty schemas that Postgres keeps
# for temporary tables. ANALYZE rewrites pg_statistic, whose rows are dropped with their table.
_ROW_FILTERS = {
    "pg_statistic": "false",
    "pg_namespace": "nspname IN ('pg_catalog', 'pg_toast', 'information_schema')",
    "pg_init_privs": "classoid <> 'pg_namespace'::regclass",
    "pg_description": "objoid <> (SELECT 'public'::regnamespace::oid)",
}
_SNAPSHOT_ROW_FILTERS = {
    "pg_namespace": "nspname !~ '^pg_(toast_)?temp_'",
    "pg_statistic": "starelid >= 16384",
}
_DATABASE_OID = "(SELECT oid FROM pg_database WHERE datname = current_database())"
# On an external server, only these rows of the shared catalogs belong to the run.
_SHARED_ROW_FILTERS = {
    "pg_database": f"oid = {_DATABASE_OID}",
    "pg_db_role_setting": f"setdatabase = {_DATABASE_OID}",
    "pg_shdescription": f"objoid = {_DATABASE_OID}",
    "pg_shseclabel": f"objoid = {_DATABASE_OID}",
}
# An insert or an update adds to the second count, and a delete without them lowers the first.
# Planning dominates the cost, since dropping a schema invalidates every plan: hence one aggregate.
# An ordinary role cannot read xmin in pg_subscription.
_FINGERPRINT = """
    SELECT count(*), count(*) FILTER (WHERE age(xmin) <= (SELECT age(%s::text::xid))),
           (SELECT count(*) FROM pg_get_replication_slots() WHERE {slot_filter}),
           (SELECT count(*) FROM pg_subscription WHERE subdbid = {database_oid})
    FROM ({catalog_rows}) AS catalog_rows"""


class DatabaseCleaner:
    def __init__(
        self, session: Session, owns_server: bool, saved_rows: SavedRows | None = None
    ) -> None:
        """Record the state of the database of `session`, which is new or has just `saved_rows`.

        With `owns_server`, roles and other databases are part of that state.
        """
        self._session = session
        self._owns_server = owns_server
        self._saved_rows = saved_rows
        self._reset_count = 0
        self._catalogs = session.execute(_LIST_CATALOGS).fetchall()
        self._clean_up_query = self._build_clean_up_query()
        self._fingerprint_query = self._build_fingerprint_query()
        self._first_xid = self._read_next_xid()
        self._initial_fingerprint = self._read_fingerprint()

    def clean_up(self) -> bool:
        """Remove sessions and new objects. Return whether the initial state is restored."""
        if not terminate_sessions(self._session, self._owns_server):
            return False
        if self._session.execute(_ANY_PREPARED).rowcount:
            roll_back_prepared_transactions(self._session)
            # One in another database can only be rolled back from there.
            if self._owns_server and self._session.execute(_ANY_PREPARED).rowcount:
                return False
        self._session.execute(self._clean_up_query)
        if self._read_fingerprint() != self._initial_fingerprint:
            return False
        if self._saved_rows:
            if not self._saved_rows.restore(self._session, self._first_xid):
                return False
            self._first_xid = self._read_next_xid()
        self._reset_count += 1
        if self._owns_server and self._reset_count % _RESETS_PER_VACUUM == 0:
            names = ", ".join(f"pg_catalog.{name}" for name, _ in self._catalogs)
            self._session.execute(f"VACUUM {names}")
        return True

    def _build_clean_up_query(self) -> str:
        if self._saved_rows:
            [(last_oid,)] = self._session.execute(_LAST_OID)
            return _DROP_NEW_OBJECTS.format(last_oid=last_oid)
        statements = [_DROP_SCHEMAS, _DROP_ROLES] if self._owns_server else [_DROP_SCHEMAS]
        statements += [create for (create,) in self._session.execute(_DESCRIBE_PUBLIC_SCHEMA)]
        return "; ".join(statements)

    def _build_fingerprint_query(self) -> str:
        row_filters = _SNAPSHOT_ROW_FILTERS if self._saved_rows else _ROW_FILTERS
        if not self._owns_server:
            row_filters = row_filters | _SHARED_ROW_FILTERS
        catalog_rows = " UNION ALL ".join(
            f"SELECT xmin FROM pg_catalog.{name} WHERE {row_filters.get(name, 'true')}"
            for name, is_shared in self._catalogs
            if self._owns_server or not is_shared or name in row_filters
        )
        slot_filter = "true" if self._owns_server else f"datoid = {_DATABASE_OID}"
        return _FINGERPRINT.format(
            database_oid=_DATABASE_OID, slot_filter=slot_filter, catalog_rows=catalog_rows
        )

    def _read_next_xid(self) -> str:
        [(next_xid,)] = self._session.execute(_NEXT_XID)
        return str(next_xid)

    def _read_fingerprint(self) -> list[Any]:
        return self._session.execute(self._fingerprint_query, [self._first_xid]).fetchall()


def terminate_sessions(session: Session, owns_server: bool) -> bool:
    """Return True once they have exited. Until then, one of them could still commit."""
    deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
    while session.execute(_TERMINATE_SESSIONS, [owns_server]).rowcount:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


def roll_back_prepared_transactions(session: Session, schema: str | None = None) -> None:
    """Roll back those of the session's database, or only those that hold a lock in `schema`."""
    if schema is None:
        rows = session.execute(_PREPARED_IN_DATABASE)
    else:
        rows = session.execute(_PREPARED_IN_SCHEMA, {"schema": schema})
    for (transaction_name,) in rows.fetchall():
        session.execute(SQL("ROLLBACK PREPARED {}").format(transaction_name))


def format_statement(template: str, name: str) -> Composed:
    """Return `template` with `name` as a quoted identifier in place of its `{}`."""
    return SQL(template).format(Identifier(name))
