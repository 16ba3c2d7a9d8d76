"""Makes a built-in engine wait for the replica, in a run that has one."""

from ninelives.workers.context import Context


def get_engine_url(ctx: Context) -> str:
    return f"{ctx.url}?wait_for_replica=true" if ctx.has_replica else ctx.url


def get_replication_settings(store: str) -> dict[str, str]:
    """Return the `server_settings` that this needs. They have no effect without a replica."""
    return {"synchronous_standby_names": "*"} if store == "postgres" else {}
