"""The SQL of the lease registry and the fenced resource on SQLite."""

from ninelives.engines.lease.statements import RegistryStatements, ResourceStatements

# The 1 in each name is the storage format version.
REGISTRY = RegistryStatements(
    schema=(
        """CREATE TABLE IF NOT EXISTS "{ns}pacts1" (
            place INTEGER PRIMARY KEY,
            key TEXT NOT NULL UNIQUE,
            docket TEXT NOT NULL,
            pact TEXT NOT NULL,
            retainer TEXT NOT NULL DEFAULT '',
            due TEXT NOT NULL DEFAULT '00000000000000000000',
            token INTEGER NOT NULL DEFAULT 0)""",
        """CREATE INDEX IF NOT EXISTS "{ns}pacts1_due" ON "{ns}pacts1" (docket, due)
            WHERE due <> ''""",
    ),
    enqueue="""
        INSERT OR IGNORE INTO "{ns}pacts1" (key, docket, pact)
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
        FROM json_each(?1)""",
    claim="""
        UPDATE "{ns}pacts1" SET retainer = key || ':' || ?4, due = ?3, token = token + 1
        WHERE place = (
            SELECT place FROM json_each(?1) AS wanted
            CROSS JOIN "{ns}pacts1" INDEXED BY "{ns}pacts1_due"
            WHERE docket = wanted.value AND due <> '' AND due <= ?2 LIMIT 1)
        RETURNING pact, retainer, token""",
    apply="""
        UPDATE "{ns}pacts1" SET retainer = ?4, due = ?5
        WHERE key = ?1 AND retainer = ?2 AND due > ?3
        RETURNING 1""",
    dump="""SELECT pact, retainer, due, token FROM "{ns}pacts1" ORDER BY place""",
)

RESOURCE = ResourceStatements(
    schema=(
        """CREATE TABLE IF NOT EXISTS "{ns}resource1" (
            key TEXT PRIMARY KEY,
            token TEXT NOT NULL,
            value TEXT NOT NULL,
            version INTEGER NOT NULL) WITHOUT ROWID""",
    ),
    write="""
        INSERT INTO "{ns}resource1" AS cell VALUES (?1, ?2, ?3, 1)
        ON CONFLICT (key) DO UPDATE SET token = ?2, value = ?3, version = cell.version + 1
        WHERE cell.token <= ?2
        RETURNING version""",
    dump="""SELECT key, token, value, version FROM "{ns}resource1" """,
)
