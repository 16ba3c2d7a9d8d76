"""Two doctors each see the other on call, and both leave. Repeatable read allows it.

ninelives explore examples/write_skew.py:broken --faults none
ninelives explore examples/write_skew.py:fixed --faults none
"""

import contextlib

import psycopg

from ninelives import Scenario


def create(ctx):
    with psycopg.connect(ctx.url) as db:
        db.execute("CREATE TABLE on_call AS VALUES ('w1'), ('w2')")


def leaver(isolation):
    def leave(ctx):
        refused = contextlib.suppress(psycopg.errors.SerializationFailure)
        with refused, psycopg.connect(ctx.url) as db:
            db.isolation_level = isolation
            if db.execute("SELECT count(*) FROM on_call").fetchone()[0] > 1:
                db.execute("DELETE FROM on_call WHERE column1 = %s", [ctx.worker])

    return leave


def somebody_is_on_call(ctx):
    with psycopg.connect(ctx.url) as db:
        assert db.execute("SELECT * FROM on_call").fetchall(), "nobody is on call"


def scenario(isolation):
    workers = [leaver(isolation)] * 2
    return Scenario(store="postgres", setup=create, workers=workers, checks=[somebody_is_on_call])


broken = scenario(psycopg.IsolationLevel.REPEATABLE_READ)
fixed = scenario(psycopg.IsolationLevel.SERIALIZABLE)
