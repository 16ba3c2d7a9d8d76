"""An order is acknowledged although its transaction failed, since the error is only logged.

ninelives explore examples/faults/error_reply.py:broken --faults error-reply
ninelives explore examples/faults/error_reply.py:fixed --faults error-reply
"""

import psycopg

from ninelives import Scenario


def create_table(ctx):
    with psycopg.connect(ctx.url) as db:
        db.execute("CREATE TABLE orders (id int); CREATE TABLE audit (line text)")


def place_order(ctx):
    with psycopg.connect(ctx.url) as db:
        db.execute("INSERT INTO orders VALUES (1)")
        try:
            db.execute("INSERT INTO audit VALUES ('order 1')")
        except psycopg.OperationalError as error:
            print("no audit line:", error)  # The transaction is aborted, so COMMIT rolls back.
    (ctx.folder / "acknowledged").touch()


def place_order_with_savepoint(ctx):
    with psycopg.connect(ctx.url) as db:
        db.execute("INSERT INTO orders VALUES (1)")
        try:
            with db.transaction():
                db.execute("INSERT INTO audit VALUES ('order 1')")
        except psycopg.OperationalError as error:
            print("no audit line:", error)
    (ctx.folder / "acknowledged").touch()


def check_acknowledged_order_exists(ctx):
    with psycopg.connect(ctx.url) as db:
        has_order = db.execute("SELECT FROM orders").rowcount > 0
    assert has_order or not (ctx.folder / "acknowledged").exists(), "the order is lost"


def create_scenario(worker):
    checks = [check_acknowledged_order_exists]
    return Scenario(store="postgres", setup=create_table, workers=[worker], checks=checks)


broken = create_scenario(place_order)
fixed = create_scenario(place_order_with_savepoint)
