"""Parses and validates `store` values, for every kind of service.

No error message contains a password, or a part of one.
"""

import os
import re
from urllib.parse import parse_qsl, urlsplit

from ninelives.crash.redaction import redact_urls
from ninelives.harness.model.errors import BadInput

# Clients disagree on where a password with these characters ends, and their errors would quote a
# part of it.
_UNENCODED_CHARACTER = re.compile(r'[\s"\\/?#@]|%(?![0-9A-Fa-f]{2})')
# These would override the URL components that confine the run, or from which the password is read
# for redaction.
_FORBIDDEN_OPTIONS = frozenset({"host", "hostaddr", "port", "dbname", "password"})
_LOCAL_HOSTS = (None, "localhost", "127.0.0.1", "::1")


def is_url(store: str) -> bool:
    return "://" in store


def is_remote_url(url: str) -> bool:
    return urlsplit(url).hostname not in _LOCAL_HOSTS


def expand_environment_variable(store: str) -> str:
    """Resolve `$NAME`, which keeps a URL's password out of files and command lines."""
    if not (match := re.fullmatch(r"\$(\w+)", store)):
        return store
    if not (value := os.environ.get(match[1])):
        raise BadInput(f"the environment variable {match[1]} is not set")
    return value


def remove_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.username}@{parts.netloc.rpartition('@')[2]}").geturl()


def replace_path(url: str, database: str) -> str:
    return urlsplit(url)._replace(path=f"/{database}").geturl()


def validate_url(url: str) -> None:
    """Raise BadInput unless every client reads the same host, port and password from `url`."""
    if _UNENCODED_CHARACTER.search(url.partition("://")[2].rpartition("@")[0]):
        raise BadInput("special characters in a URL's user and password must be percent-encoded")
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_address = False
    if not has_address:
        raise BadInput(
            f"{redact_urls(url)} needs a host and a valid port; "
            "special characters in a password must be percent-encoded"
        )
    if options := _FORBIDDEN_OPTIONS.intersection(dict(parse_qsl(parts.query))):
        raise BadInput(f"give {min(options)} in its own URL component, not as a query parameter")
