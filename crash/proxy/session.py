"""The identity of a client connection among those of several servers."""

from typing import NamedTuple


class Session(NamedTuple):
    service: str
    server_id: int | str  # The backend's pid on Postgres; on Redis, `addr` in CLIENT LIST.
