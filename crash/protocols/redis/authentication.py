"""Replaces the placeholder password in a Redis client's commands with the real one."""

from ninelives.crash.protocols.authentication import Authenticator, Credentials
from ninelives.crash.protocols.base import ProtocolConnection
from ninelives.crash.protocols.redis import framing
from ninelives.crash.redaction import PLACEHOLDER_PASSWORD


class RedisAuthenticator(Authenticator):
    """Substitutes the password in AUTH and HELLO. In any other command the placeholder is data."""

    def __init__(self, protocol: ProtocolConnection, credentials: Credentials) -> None:
        super().__init__(protocol, credentials)
        self.from_server = protocol.from_server
        self._command_framer = framing.Framer(self.from_client)

    def advance(self) -> None:
        while self.from_client and (command := self._command_framer.read_command()):
            if framing.get_command_name(command) in (b"AUTH", b"HELLO"):
                command = self._substitute_password(command)
            self._protocol.from_client += command

    def _substitute_password(self, command: bytes) -> bytes:
        arguments = framing.split_arguments(command)
        match [argument.upper() for argument in arguments]:
            case [b"AUTH", _] | [b"AUTH", _, _]:
                index = len(arguments) - 1
            case [b"HELLO", _, b"AUTH", _, _, *_]:
                index = 4
            case [b"HELLO", _, b"SETNAME", _, b"AUTH", _, _]:
                index = 6
            case _:
                return command
        if arguments[index] != PLACEHOLDER_PASSWORD.encode():
            return command
        arguments[index] = self._credentials.password
        return framing.encode_command(*arguments)
