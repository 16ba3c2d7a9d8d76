"""The SQL of the lease registry and the fenced resource on Postgres."""

from ninelives.engines.lease.statements import RegistryStatements, ResourceStatements

# The 1 in each name is the storage format version.
REGISTRY = RegistryStatements(
    schema=(
        """CREATE TABLE IF NOT EXISTS pacts1 (
            place bigint GENERATED ALWAYS AS IDENTITY,
            key text COLLATE "C" PRIMARY KEY,
            docket text COLLATE "C" NOT NULL,
            pact text NOT NULL,
            retainer text NOT NULL DEFAULT '',
            due text COLLATE "C" NOT NULL DEFAULT '00000000000000000000',
            token bigint NOT NULL DEFAULT 0)""",
        "CREATE INDEX IF NOT EXISTS pacts1_due ON pacts1 (docket, due) WHERE due <> ''",
    ),
    # The advisory lock serializes batches: two that share ids in different orders would deadlock.
    enqueue="""
        INSERT INTO pacts1 (key, docket, pact)
        SELECT new ->> 0, new ->> 1, new ->> 2 FROM jsonb_array_elements($1::jsonb) AS new
        WHERE (SELECT true FROM pg_advisory_xact_lock(hashtext(current_schema()), 1))
        ON CONFLICT (key) DO NOTHING""",
    claim="""
        UPDATE pacts1 SET retainer = key || ':' || $4, due = $3, token = token + 1
        WHERE key = (
            SELECT key FROM jsonb_array_elements_text($1::jsonb) AS wanted, LATERAL (
                SELECT key FROM pacts1 WHERE docket = wanted AND due <> '' AND due <= $2
                ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED) AS first
            LIMIT 1)
        RETURNING pact, retainer, token""",
    apply="""
        UPDATE pacts1 SET retainer = $4, due = $5
        WHERE key = $1 AND retainer = $2 AND due > $3
        RETURNING 1""",
    dump="SELECT pact, retainer, due, token FROM pacts1 ORDER BY place",
)

RESOURCE = ResourceStatements(
    schema=(
        """CREATE TABLE IF NOT EXISTS resource1 (
            key text COLLATE "C" PRIMARY KEY,
            token text COLLATE "C" NOT NULL,
            value text NOT NULL,
            version bigint NOT NULL)""",
    ),
    write="""
        INSERT INTO resource1 AS cell VALUES ($1, $2, $3, 1)
        ON CONFLICT (key) DO UPDATE SET token = $2, value = $3, version = cell.version + 1
        WHERE cell.token <= $2
        RETURNING version""",
    dump="SELECT key, token, value, version FROM resource1",
)
