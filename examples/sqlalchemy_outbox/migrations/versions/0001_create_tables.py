from alembic import op
from sqlalchemy import Column, Integer

revision = "0001"
down_revision = None


def upgrade():
    op.create_table("orders", Column("id", Integer, primary_key=True))
    op.create_table("outbox", Column("order_id", Integer, primary_key=True))
    op.create_table(
        "shipments",
        Column("id", Integer, primary_key=True),
        Column("order_id", Integer, nullable=False),
    )
