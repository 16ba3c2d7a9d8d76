"""An order is acknowledged once SQLite has committed it, but before its log is synced.

ninelives explore examples/faults/power_loss.py:broken --faults power-loss
ninelives explore examples/faults/power_loss.py:fixed --faults power-loss
"""

import sqlite3
from contextlib import closing

from ninelives import Scenario


def connect(ctx):
    return closing(sqlite3.connect(ctx.path, autocommit=True))


def create_table(ctx):
    with connect(ctx) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (id int)")


def check_acknowledged_orders_exist(ctx):
    with connect(ctx) as db:
        stored = {order_id for (order_id,) in db.execute("SELECT id FROM orders")}
    assert {operation.args for operation in ctx.history.operations} <= stored, "an order is lost"


def create_scenario(synchronous):
    def place_orders(ctx):
        with connect(ctx) as db:
            db.execute(f"PRAGMA synchronous = {synchronous}")
            for order_id in (1, 2):
                db.execute("INSERT INTO orders VALUES (?)", [order_id])
                ctx.record("acknowledged", order_id)

    checks = [check_acknowledged_orders_exist]
    return Scenario(store="sqlite", setup=create_table, workers=[place_orders], checks=checks)


broken = create_scenario("NORMAL")  # A commit outlasts any kill, but not a power loss.
fixed = create_scenario("FULL")
