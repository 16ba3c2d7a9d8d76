"""Authenticates to Postgres for a client, with a plain password, MD5 or SCRAM."""

import hashlib

from ninelives.crash.protocols.authentication import Authenticator, Credentials
from ninelives.crash.protocols.base import ProtocolConnection
from ninelives.crash.protocols.postgres import framing, scram

_AUTHENTICATION_KIND = ord("R")
# The codes of the Authentication messages.
_CLEARTEXT = 3
_MD5 = 5
_SASL = 10
_SASL_CONTINUE = 11
_SASL_FINAL = 12


class PostgresAuthenticator(Authenticator):
    """Answers the server's challenges, so the client sees a server with `trust` authentication.

    A client that connects as another role than the URL's answers them itself.
    """

    def __init__(self, protocol: ProtocolConnection, credentials: Credentials) -> None:
        super().__init__(protocol, credentials)
        self._is_started = False
        self._is_authenticating = False
        self._user = b""
        self._scram = scram.ScramClient(credentials.password)

    def advance(self) -> None:
        while not self._is_started and (end := framing.find_startup_end(self.from_client)):
            self._read_startup(end)
        while self._is_authenticating and (
            end := framing.find_message_end(self.from_server, 0, framing.SERVER_KINDS)
        ):
            self._read_server_message(end)
        if self._is_started:
            self._protocol.from_client += self.from_client
            self.from_client.clear()
        if not self._is_authenticating:
            self._protocol.from_server += self.from_server
            self.from_server.clear()

    def remove_responses(self, client_bytes: bytes) -> bytes:
        rest = bytearray(client_bytes)
        while end := framing.find_startup_end(rest):
            message = bytes(rest[:end])
            del rest[:end]
            if message[4:8] not in framing.ENCRYPTION_REQUESTS:
                while rest[:1] == b"p":
                    del rest[: 1 + int.from_bytes(rest[1:5])]
                return message + rest
        return bytes(rest)

    def _read_startup(self, end: int) -> None:
        if self.from_client[4:8] in framing.ENCRYPTION_REQUESTS:
            self._protocol.decline_encryption()
            del self.from_client[:end]
            return
        fields = bytes(self.from_client[8:end]).split(b"\0")
        self._user = dict(zip(fields[::2], fields[1::2], strict=False)).get(b"user", b"")
        self._is_started = True
        self._is_authenticating = self._credentials.user in (self._user, b"")

    def _read_server_message(self, end: int) -> None:
        message = bytes(self.from_server[:end])
        del self.from_server[:end]
        if message[0] != _AUTHENTICATION_KIND:
            self._protocol.from_server += message
            return
        code = int.from_bytes(message[5:9])
        if code == _SASL_FINAL:
            self._scram.verify_server(message[9:])
        elif response := self._create_response(code, message[9:]):
            self._protocol.to_server += b"p" + (len(response) + 4).to_bytes(4) + response
        else:
            self._is_authenticating = False
            self._protocol.from_server += message

    def _create_response(self, code: int, challenge: bytes) -> bytes | None:
        """Return None for AuthenticationOk, and for a method that takes no password."""
        password = self._credentials.password
        if code == _CLEARTEXT:
            return password + b"\0"
        if code == _MD5:
            stored_hash = hashlib.md5(password + self._user).hexdigest().encode()
            return b"md5" + hashlib.md5(stored_hash + challenge).hexdigest().encode() + b"\0"
        if code == _SASL and scram.MECHANISM in challenge.split(b"\0"):
            message = self._scram.create_first_message()
            return scram.MECHANISM + b"\0" + len(message).to_bytes(4) + message
        if code == _SASL_CONTINUE:
            return self._scram.create_final_message(challenge)
        return None
