"""Ports with `hides_password`: the proxy authenticates, and accepts only its own user."""

import os
import socket
import subprocess
from urllib.parse import quote, urlsplit

import psycopg
import pytest
import redis
from psycopg.sql import SQL

from ninelives.crash.proxy import socket_owner
from ninelives.crash.redaction import PLACEHOLDER_PASSWORD
from ninelives.harness.services import open_service

NOBODY_UID = 65534
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@pytest.fixture(params=["listen", "relay"])
def open_public_url(request, start_proxy):
    def open_url(server_url):
        proxy = start_proxy(server_url)
        url = proxy.call(getattr(proxy.server, request.param), "bob", True)
        assert urlsplit(url).password == PLACEHOLDER_PASSWORD
        assert urlsplit(url).port != urlsplit(server_url).port
        return url

    return open_url


@pytest.fixture(scope="module")
def challenge_server():
    """The method `md5` uses SCRAM for a role that has a SCRAM verifier."""
    with open_service("postgres") as store:
        [(path,)] = store.execute("SHOW hba_file")
        with open(path, "w") as file:  # noqa: PTH123
            file.write("host all all 127.0.0.1/32 md5\n")
        store.server.crash()
        store.server.start()
        yield store


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_client_never_receives_the_password(open_public_url, redis_url, protocol):
    url = open_public_url(redis_url)
    with redis.Redis.from_url(url, protocol=protocol) as client:
        assert client.echo(PLACEHOLDER_PASSWORD) == PLACEHOLDER_PASSWORD.encode()
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(url.replace(PLACEHOLDER_PASSWORD, "wrong"), protocol=protocol).ping()


@pytest.mark.parametrize("encryption", ["md5", "scram-sha-256"])
@pytest.mark.parametrize("password", ["p@ss word", "\u2168\u00a0\u00ad", "\u2168\x07"])
def test_postgres_challenges_are_answered(
    open_public_url, challenge_server, namespace, encryption, password
):
    challenge_server.execute(SQL("SET password_encryption = {}").format(encryption))
    challenge_server.execute(SQL(f"CREATE ROLE {namespace} LOGIN PASSWORD {{}}").format(password))
    server = urlsplit(challenge_server.url)
    url = open_public_url(
        f"postgresql://{namespace}:{quote(password, safe='')}@127.0.0.1:{server.port}/postgres"
    )
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT current_user").fetchone() == (namespace,)
    with psycopg.connect(url, user="postgres", password=server.password) as connection:
        assert connection.execute("SELECT current_user").fetchone() == ("postgres",)
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(url, user="postgres")


@requires_root
@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_connection_from_another_user_is_closed(open_public_url, kind, request):
    url = urlsplit(open_public_url(request.getfixturevalue(f"{kind}_url")))
    # A PING, or an SSLRequest: each gets a reply without authentication.
    message = r"PING\r\n" if kind == "redis" else r"\x00\x00\x00\x08\x04\xd2\x16\x2f"
    script = f"exec 3<>/dev/tcp/127.0.0.1/{url.port}; echo connected; printf '{message}' >&3"
    command = ["bash", "-c", f"{script}; head -c 1 <&3"]
    own, other = (
        subprocess.run(command, user=uid, cwd="/", capture_output=True, timeout=30).stdout
        for uid in (0, NOBODY_UID)
    )
    assert own in (b"connected\n-", b"connected\nN")
    assert other == b"connected\n"


@pytest.mark.parametrize("find_uid", [socket_owner.query_sock_diag, socket_owner.scan_proc_net])
def test_closed_socket_has_no_owner(find_uid):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            addresses = (client.getsockname(), listener.getsockname())
            assert find_uid(*addresses) == os.geteuid()
        assert find_uid(*addresses) is None
