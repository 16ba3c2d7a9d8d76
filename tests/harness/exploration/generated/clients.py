"""Send a program's commands to real servers through redis-py and psycopg.

`execute_commands` appends each counter value that the server returns to `received_values`.
"""

from contextlib import contextmanager, nullcontext
from uuid import uuid4

import psycopg
import redis
from psycopg_pool import ConnectionPool

from .programs import KEYS, SET_OFFSET, Mode, Operation

# Not below a worker's thread count: contention for a pooled connection is not a scheduling point.
POOL_SIZE = 2

VALUE_OPERATIONS = {
    Operation.GET,
    Operation.GET_WITH_UUID,
    Operation.GET_FOR_UPDATE,
    Operation.INCREMENT,
}

INCREMENT_SCRIPT = "redis.call('INCR', KEYS[1]) return 1"

SCHEMA = """
CREATE UNLOGGED TABLE counters (key varchar(1), value integer);
CREATE UNLOGGED TABLE uuids (key varchar(1), id uuid);
CREATE FUNCTION increment(text) RETURNS boolean LANGUAGE sql
    AS 'UPDATE counters SET value = value + 1 WHERE key = $1 RETURNING true';
"""

STATEMENTS = {
    Operation.GET: "SELECT value FROM counters WHERE key = %(key)s",
    Operation.GET_WITH_UUID: "SELECT value, %(uuid)s FROM counters WHERE key = %(key)s",
    Operation.GET_FOR_UPDATE: "SELECT value FROM counters WHERE key = %(key)s FOR UPDATE",
    Operation.INCREMENT: (
        "UPDATE counters SET value = value + 1 WHERE key = %(key)s RETURNING value"
    ),
    Operation.INCREMENT_IN_FUNCTION: "SELECT increment(%(key)s)",
    Operation.SET: "UPDATE counters SET value = %(value)s WHERE key = %(key)s",
    Operation.ADD_UUID: "INSERT INTO uuids VALUES (%(key)s, %(uuid)s)",
}


def compute_set_value(received_values):
    return (received_values[-1] if received_values else 0) + SET_OFFSET


class RedisClient:
    def __init__(self, url):
        self.url = url

    def initialize_store(self):
        with self.open_connection() as connection:
            connection.mset(dict.fromkeys(KEYS, 0))

    def read_store(self):
        with self.open_connection() as connection:
            counters = [int(value) for value in connection.mget(KEYS)]
            return counters, [connection.scard(f"uuids:{key}") for key in KEYS]

    def open_connection(self):
        return redis.Redis.from_url(self.url, socket_timeout=None)

    @contextmanager
    def open_pool(self):
        """Yield a function that returns a context manager for a pooled connection."""
        pool = redis.BlockingConnectionPool.from_url(
            self.url, max_connections=POOL_SIZE, socket_timeout=None
        )
        with redis.Redis.from_pool(pool) as connection:
            yield lambda: nullcontext(connection)

    def execute_commands(self, connection, mode, commands, received_values):
        if mode is Mode.SEQUENTIAL:
            for command in commands:
                reply = self.send_command(connection, command, received_values)
                received_values += self.parse_reply(command, reply)
            return
        pipeline = connection.pipeline(transaction=mode is Mode.TRANSACTION)
        for command in commands:
            self.send_command(pipeline, command, received_values)
        for command, reply in zip(commands, pipeline.execute(), strict=True):
            received_values += self.parse_reply(command, reply)

    def send_command(self, connection, command, received_values):
        match command.operation:
            case Operation.GET:
                return connection.get(command.key)
            case Operation.GET_WITH_UUID:
                return connection.mget(command.key, str(uuid4()))
            case Operation.INCREMENT:
                return connection.incr(command.key)
            case Operation.INCREMENT_IN_FUNCTION:
                return connection.eval(INCREMENT_SCRIPT, 1, command.key)
            case Operation.SET:
                return connection.set(command.key, compute_set_value(received_values))
            case Operation.ADD_UUID:
                return connection.sadd(f"uuids:{command.key}", str(uuid4()))
        raise ValueError(f"Redis does not support {command.operation}")

    def parse_reply(self, command, reply):
        if command.operation is Operation.GET_WITH_UUID:
            return [int(reply[0])]
        return [int(reply)] if command.operation in VALUE_OPERATIONS else []


class PostgresClient:
    def __init__(self, url):
        self.url = url

    def initialize_store(self):
        with self.open_connection() as connection:
            connection.execute(SCHEMA)
            connection.execute("INSERT INTO counters SELECT unnest(%s::text[]), 0", [list(KEYS)])

    def read_store(self):
        with self.open_connection() as connection:
            counters = dict(connection.execute("SELECT key, value FROM counters").fetchall())
            uuid_keys = [key for (key,) in connection.execute("SELECT key FROM uuids")]
        return [counters[key] for key in KEYS], [uuid_keys.count(key) for key in KEYS]

    def open_connection(self):
        return psycopg.connect(self.url, autocommit=True)

    @contextmanager
    def open_pool(self):
        """Yield a function that returns a context manager for a pooled connection."""
        with ConnectionPool(self.url, min_size=POOL_SIZE, kwargs={"autocommit": True}) as pool:
            pool.wait()
            yield pool.connection

    def execute_commands(self, connection, mode, commands, received_values):
        if mode in (Mode.SEQUENTIAL, Mode.TRANSACTION):
            with connection.transaction() if mode is Mode.TRANSACTION else nullcontext():
                for command in commands:
                    cursor = self.send_command(connection, command, received_values)
                    received_values += self.parse_reply(command, cursor)
            return
        cursors = []
        with connection.pipeline():
            for index, command in enumerate(commands):
                # connection.transaction() would send a Sync of its own.
                commits = mode is Mode.COMMITTING_PIPELINE and index < len(commands) - 1
                if commits:
                    connection.execute("BEGIN")
                cursors.append(self.send_command(connection, command, received_values))
                if commits:
                    connection.execute("COMMIT")
        for command, cursor in zip(commands, cursors, strict=True):
            received_values += self.parse_reply(command, cursor)

    def send_command(self, connection, command, received_values):
        value = compute_set_value(received_values)
        parameters = {"key": command.key, "uuid": uuid4(), "value": value}
        return connection.execute(STATEMENTS[command.operation], parameters)

    def parse_reply(self, command, cursor):
        return [cursor.fetchone()[0]] if command.operation in VALUE_OPERATIONS else []


def create_client(store, url):
    return {"redis": RedisClient, "postgres": PostgresClient}[store](url)
