"""Reads the whole state of a private Redis, so that two states can be compared."""

from typing import Any

_MAX_KEY_COUNT = 1000  # Reading more at each point would cost more than it saves.


def read_state(client: Any) -> object | None:
    """`client` uses database 0. Return None if there are too many keys, or any has a TTL."""
    info = client.info("keyspace", "memory")
    databases = {int(name[2:]): info[name] for name in info if name[2:].isdigit()}
    has_ttl = any(each["expires"] or each.get("subexpiry") for each in databases.values())
    if has_ttl or sum(each["keys"] for each in databases.values()) > _MAX_KEY_COUNT:
        return None
    state: list[object] = [info.get("number_of_cached_scripts")]
    pipeline = client.pipeline(transaction=False)
    for database in sorted(databases):
        names = sorted(pipeline.select(database).keys().select(0).execute()[1])
        pipeline.select(database)
        for name in names:
            pipeline.dump(name)
        state += [database, names, pipeline.select(0).execute()]
    return state
