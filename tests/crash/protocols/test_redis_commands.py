"""The classification of Redis commands."""

import math

import pytest

from ninelives.crash.protocols.redis import commands, framing


@pytest.mark.parametrize(
    ("command", "seconds", "is_withdrawable"),
    [
        (b"blpop a b 1.5", 1.5, True),
        (b"BZPOPMIN a 0", math.inf, True),
        (b"BLMOVE a b LEFT RIGHT 2", 2, True),
        (b"BLMPOP 3 1 a LEFT COUNT 5", 3, True),
        (b"XREADGROUP GROUP BLOCK STREAMS NOACK block 250 STREAMS a >", 0.25, True),
        (b"XREAD COUNT 1 BLOCK 0 STREAMS $ 0-1", math.inf, True),
        (b"XREAD BLOCK 1000 STREAMS a b 0 $", 1, False),
        (b"XREAD BLOCK 1000 STREAMS a +", 1, False),
        (b"WAIT 1 500", 0.5, False),
        (b"WAITAOF 1 0 0", math.inf, False),
        (b"XREAD STREAMS BLOCK 0", None, False),
        (b"XREAD BLOCK", None, False),
        (b"BLPOP a -1", None, False),
        (b"BLPOP a nan", None, False),
        (b"BLPOP", None, False),
        (b"LPOP a 1", None, False),
    ],
)
def test_blocking_command_is_classified_by_its_arguments(command, seconds, is_withdrawable):
    frame = framing.encode_command(*command.split())
    assert commands.get_blocking_seconds(frame) == seconds
    assert commands.is_withdrawable(frame) is is_withdrawable
