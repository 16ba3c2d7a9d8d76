"""The client side of SCRAM-SHA-256 (RFC 5802) as Postgres uses it, without channel binding."""

import hashlib
import hmac
import secrets
import stringprep
import unicodedata
from base64 import b64decode, b64encode
from functools import lru_cache

from ninelives.crash.protocols.base import ProtocolError

MECHANISM = b"SCRAM-SHA-256"

_NONCE_BYTES = 18  # As in libpq.
_PROHIBITED_TABLES = (
    stringprep.in_table_a1,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c5,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)


class ScramClient:
    def __init__(self, password: bytes) -> None:
        self._password = password
        self._nonce = b64encode(secrets.token_bytes(_NONCE_BYTES))
        self._first_message = b"n=,r=" + self._nonce  # The user is in the startup message.
        self._expected_final_message: bytes | None = None

    def create_first_message(self) -> bytes:
        return b"n,," + self._first_message

    def create_final_message(self, challenge: bytes) -> bytes:
        try:
            nonce, salt, iteration_count = (field[2:] for field in challenge.split(b",")[:3])
            key = _derive_key(self._password, b64decode(salt), int(iteration_count))
        except ValueError as error:
            raise ProtocolError("the server's SCRAM challenge is malformed") from error
        if not nonce.startswith(self._nonce):
            raise ProtocolError("the server's SCRAM nonce does not extend the client's")
        message = b"c=biws,r=" + nonce
        transcript = b",".join((self._first_message, challenge, message))
        client_key = hmac.digest(key, b"Client Key", "sha256")
        signature = hmac.digest(hashlib.sha256(client_key).digest(), transcript, "sha256")
        proof = bytes(left ^ right for left, right in zip(client_key, signature, strict=True))
        server_key = hmac.digest(key, b"Server Key", "sha256")
        server_signature = hmac.digest(server_key, transcript, "sha256")
        self._expected_final_message = b"v=" + b64encode(server_signature)
        return message + b",p=" + b64encode(proof)

    def verify_server(self, final_message: bytes) -> None:
        if final_message != self._expected_final_message:
            raise ProtocolError("the server's SCRAM signature is wrong")


@lru_cache(maxsize=8)  # The salt is constant for a role, and PBKDF2 would block the event loop.
def _derive_key(password: bytes, salt: bytes, iteration_count: int) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", _normalize_password(password), salt, iteration_count)


def _normalize_password(password: bytes) -> bytes:
    """Apply SASLprep (RFC 4013). Postgres uses a password that SASLprep rejects as it is."""
    text = "".join(
        " " if stringprep.in_table_c12(character) else character
        for character in password.decode(errors="surrogateescape")
        if stringprep.in_table_c12(character) or not stringprep.in_table_b1(character)
    )
    if not text or any(in_table(char) for char in text for in_table in _PROHIBITED_TABLES):
        return password
    is_right_to_left = [stringprep.in_table_d1(character) for character in text]
    if any(is_right_to_left) and (
        any(map(stringprep.in_table_d2, text)) or not (is_right_to_left[0] and is_right_to_left[-1])
    ):
        return password
    return unicodedata.normalize("NFKC", text).encode()
