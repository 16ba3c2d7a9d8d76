"""Orders reach shipping through an outbox and a Redis stream. The variable BUG selects a bug.

early-delete      The relay commits the deletion of an outbox row before it adds it to the stream.
no-autoclaim      Nothing takes over an entry that a dead consumer has left pending.
no-deduplication  An entry that is relayed or delivered twice is shipped twice.

`python orders.py order|relay|consume` runs one of the three processes.
"""

import os
import sys
import time

import redis
from sqlalchemy import create_engine, delete, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

BUG = os.environ.get("BUG")
STREAM, GROUP = "orders", "shipping"
engine = create_engine(os.environ["DATABASE_URL"])
broker = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class OutboxEntry(Base):
    __tablename__ = "outbox"
    order_id: Mapped[int] = mapped_column(primary_key=True)


class Shipment(Base):
    __tablename__ = "shipments"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int]


def create_order():
    with Session(engine) as session, session.begin():
        session.add(order := Order())
        session.flush()
        session.add(OutboxEntry(order_id=order.id))


def relay_outbox():
    while True:
        with Session(engine) as session:
            order_ids = session.scalars(delete(OutboxEntry).returning(OutboxEntry.order_id)).all()
            if BUG == "early-delete":
                session.commit()
            for order_id in order_ids:
                broker.xadd(STREAM, {"order_id": order_id})
            session.commit()
        time.sleep(1)


def ship_order(order_id):
    with Session(engine) as session, session.begin():
        session.get(Order, order_id, with_for_update=True)
        is_shipped = session.scalar(select(Shipment).filter_by(order_id=order_id))
        if not is_shipped or BUG == "no-deduplication":
            session.add(Shipment(order_id=order_id))


def read_entries(consumer):
    if BUG != "no-autoclaim":
        _, entries, _ = broker.xautoclaim(STREAM, GROUP, consumer, min_idle_time=30_000)
        if entries:
            return entries
    streams = broker.xreadgroup(GROUP, consumer, {STREAM: ">"}, block=4000)
    return [entry for _, entries in streams for entry in entries]


def consume_stream():
    try:
        broker.xgroup_create(STREAM, GROUP, id="0", mkstream=True)
    except redis.ResponseError as error:
        if "BUSYGROUP" not in str(error):
            raise
    while True:
        for entry_id, fields in read_entries(f"consumer-{os.getpid()}"):
            ship_order(int(fields["order_id"]))
            broker.xack(STREAM, GROUP, entry_id)


if __name__ == "__main__":
    {"order": create_order, "relay": relay_outbox, "consume": consume_stream}[sys.argv[1]]()
