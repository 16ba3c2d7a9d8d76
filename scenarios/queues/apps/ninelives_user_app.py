# mypy: ignore-errors
"""Imports the user's unedited app, with each client of its store pointed at the private server.

The redirection only makes the app work. What keeps it from other servers is the confinement.
"""

import functools
import importlib.util
import os
import pkgutil
import sys
from urllib.parse import unquote, urlsplit

from ninelives_job import URL

REFERENCE = os.environ.get("NINELIVES_APP")
# The name of the presets' job. In a user's app it must not replace one of theirs.
TASK = "ninelives_work" if REFERENCE else "work"

_REDIS_ADDRESS_ARGUMENTS = ("ssl", "path", "username", "credential_provider")


def import_app(resolve=pkgutil.resolve_name):
    from ninelives_confinement import confine_process

    confine_process()
    if URL.startswith("redis"):
        _redirect_redis()
    else:
        for module, redirect in (("psycopg", _redirect_psycopg), ("asyncpg", _redirect_asyncpg)):
            if importlib.util.find_spec(module):
                redirect()
    # An installed app looks like a library, which a warm start would import unconfined.
    sys.audit("ninelives.import_app")
    return resolve(REFERENCE)


def require_type(value, expected_type, description):
    if not isinstance(value, expected_type):
        raise TypeError(f"expected {description}, not a {type(value).__name__}")
    return value


def _redirect_redis():
    import redis.asyncio.connection
    import redis.connection

    for module in (redis.connection, redis.asyncio.connection):
        _redirect_redis_pool(module)


def _redirect_redis_pool(module):
    url = urlsplit(URL)
    address = {"host": url.hostname, "port": url.port, "db": int(url.path[1:] or 0)}
    address["password"] = url.password and unquote(url.password)
    initialize = module.ConnectionPool.__init__

    @functools.wraps(initialize)
    def initialize_redirected(self, connection_class=module.Connection, *args, **kwargs):
        if issubclass(connection_class, (module.SSLConnection, module.UnixDomainSocketConnection)):
            connection_class = module.Connection
        kwargs = {k: v for k, v in kwargs.items() if not k.startswith(_REDIS_ADDRESS_ARGUMENTS)}
        initialize(self, connection_class, *args, **kwargs | address)

    module.ConnectionPool.__init__ = initialize_redirected


def _redirect_psycopg():
    import psycopg

    def get_parameters(cls, conninfo, **kwargs):
        return psycopg.conninfo.conninfo_to_dict(URL, sslmode="disable")

    async def get_parameters_async(cls, conninfo, **kwargs):
        return get_parameters(cls, conninfo)

    psycopg.Connection._get_connection_params = classmethod(get_parameters)
    psycopg.AsyncConnection._get_connection_params = classmethod(get_parameters_async)


def _redirect_asyncpg():
    import asyncpg.connect_utils

    parse_arguments = asyncpg.connect_utils._parse_connect_arguments
    address = dict.fromkeys(("host", "port", "user", "password", "database", "server_settings"))
    address |= {"dsn": URL, "ssl": False, "direct_tls": False}
    asyncpg.connect_utils._parse_connect_arguments = lambda **kwargs: parse_arguments(
        **kwargs | address
    )
