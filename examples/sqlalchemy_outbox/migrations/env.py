from alembic import context
from orders import Base, engine

with engine.begin() as connection:
    context.configure(connection, target_metadata=Base.metadata)
    context.run_migrations()
