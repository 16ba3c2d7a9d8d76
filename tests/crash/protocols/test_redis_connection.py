"""The frames and points of recorded Redis traffic, however the network segments it."""

from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ninelives.crash.protocols.base import ProtocolError, Stage
from ninelives.crash.protocols.redis import framing
from ninelives.crash.protocols.redis.connection import RedisConnection

short_search = settings(max_examples=60)
SHA = b"3fa9c1d2" * 5

strings = st.lists(st.sampled_from([b"\r", b"\n", b"\r\n", b"$1", b"*", b"a", b"\0"]), max_size=4)
strings = strings.map(b"".join)
leaves = st.sampled_from(
    [b"+OK", b"-ERR no", b":-7", b"_", b"$-1", b"*-1", b",1.5", b"#t", b"(123"]
).map(lambda line: line + b"\r\n") | st.builds(
    lambda kind, value: b"%b%d\r\n%b\r\n" % (kind, len(value), value),
    st.sampled_from([b"$", b"!", b"="]),
    strings,
)


def generate_aggregates(values):
    def join(kind, items):
        return b"%b%d\r\n%b" % (kind, len(items), b"".join(items))

    pairs = st.lists(st.tuples(values, values).map(b"".join), max_size=2)
    return (
        st.builds(join, st.sampled_from([b"*", b"~", b">"]), st.lists(values, max_size=3))
        | st.builds(join, st.just(b"%"), pairs)
        | st.builds(lambda attributes, value: join(b"|", attributes) + value, pairs, values)
    )


replies = st.recursive(leaves, generate_aggregates, max_leaves=6)
commands = st.lists(strings, max_size=3).map(
    lambda arguments: framing.encode_command(*arguments)
) | st.sampled_from([b"PING\r\n", b"GET a\n", b"\r\n"])


def read_frames(chunks, read):
    buffer = bytearray()
    frames = []
    framer = framing.Framer(buffer)
    for chunk in chunks:
        buffer += chunk
        frames += iter(lambda: read(framer), None)
    return frames


def iter_splits(stream):
    yield [bytes([byte]) for byte in stream]
    yield from ([stream[:offset], stream[offset:]] for offset in range(len(stream) + 1))


@short_search
@given(st.lists(replies, max_size=3))
def test_replies_are_framed_at_every_split(frames):
    for chunks in iter_splits(b"".join(frames)):
        assert read_frames(chunks, framing.Framer.read_reply) == frames


@short_search
@given(st.lists(commands, max_size=3))
def test_commands_are_framed_at_every_split(frames):
    for chunks in iter_splits(b"".join(frames)):
        assert read_frames(chunks, framing.Framer.read_command) == frames


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        (b"*1\r\n:1\r\n", "cannot start with"),
        (b"*x\r\n", "not a length"),
        (b"*1\r\n$-1\r\n", "not a length"),
        (b"*1\r\n$1_0\r\n", "not a length"),
        (b"*" + b"9" * 5000 + b"\r\n", "not a length"),
        (b"*1\r\n$1\r\nabc\r\n", "longer than its stated length"),
        (b"*1\r\n$999999999\r\n", "oversized"),
        (b"*999999999\r\n", "oversized"),
        (b"*" + b"1" * (2 << 20), "oversized"),
        (b"a" * (2 << 20), "oversized"),
        (b"\0\0\0\x08", "array of strings"),
        (b"\x16\x03\x01", "TLS"),
        (b"CLUSTER SLOTS\r\n", "Redis Cluster"),
        (b"sentinel masters\r\n", "Redis Sentinel"),
        (b"CLIENT reply off\r\n", "CLIENT REPLY"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_malformed_or_unsupported_command_raises_protocol_error(create_player, data, expected_text):
    with pytest.raises(ProtocolError, match=expected_text):
        create_player(RedisConnection).send_from_client(data)


@pytest.mark.parametrize(
    ("data", "expected_text"), [(b"HTTP/1.1", "malformed"), (b"-MOVED 1 other:6379\r\n", "Cluster")]
)
def test_malformed_or_cluster_reply_raises_protocol_error(create_player, data, expected_text):
    with pytest.raises(ProtocolError, match=expected_text):
        create_player(RedisConnection).play([b"GET a\r\n", data], [])


def test_deeply_nested_reply_is_framed_and_truncated(create_player):
    chunks = [b"GET a\r\n", b"*1\r\n" * 50_000 + b":1\r\n"]
    [(_, _, reply)], _, _ = create_player(RedisConnection).play(chunks, [])
    assert reply == "[" * 397 + "..."


def encode_lines(*lines):
    return b"".join(framing.encode_command(*line.split()) for line in lines)


def encode_confirmation(verb, channel, count):
    return b"*3" + framing.encode_command(verb, channel)[2:] + b":%d\r\n" % count


SESSION = [
    encode_lines(b"AUTH secret", b"SELECT 1", b"MULTI", b"INCR a", b"DEL c b", b"EXEC", b"LPOP q"),
    b"+OK\r\n+OK\r\n+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n:1\r\n:0\r\n",
    b"",
    b">2\r\n+invalidate\r\n_\r\n$-1\r\n",
    b"\r\n" + encode_lines(b"SUBSCRIBE a b", b"PING", b"UNSUBSCRIBE"),
    encode_confirmation(b"subscribe", b"a", 1) + encode_confirmation(b"subscribe", b"b", 2),
    b"",
    encode_lines(b"message a hello", b"pong x")
    + encode_confirmation(b"unsubscribe", b"a", 1)
    + encode_lines(b"message b late")
    + encode_confirmation(b"unsubscribe", b"b", 0),
    b"LRANGE list 0 -1\r\n",
    encode_lines(b"message a b"),
]


def test_session_has_the_same_points_at_every_split(play_at_every_split):
    points, to_server, to_client = play_at_every_split(RedisConnection, SESSION)
    assert points == [
        ("MULTI INCR a, DEL b c", "MULTI; INCR a; DEL c b; EXEC", "[1, 0]"),
        ("LPOP q", "LPOP q", "nil"),
        ("SUBSCRIBE a b", "SUBSCRIBE a b", "[subscribe, b, 2]"),
        ("UNSUBSCRIBE", "UNSUBSCRIBE", "[unsubscribe, b, 0]"),
        ("LRANGE list", "LRANGE list 0 -1", "[message, a, b]"),
    ]
    assert (to_server, to_client) == (b"".join(SESSION[::2]), b"".join(SESSION[1::2]))


def test_only_the_retry_of_an_uncached_script_is_a_point(play_at_every_split):
    call = framing.encode_command(b"EVALSHA", SHA, b"1", b"jobs", b"fetch")
    load = encode_lines(b"SCRIPT LOAD x")
    chunks = [call, b"*1\r\n:0\r\n", load + call, b"+x\r\n"]
    chunks += [b"", b"*1\r\n:1\r\n:5\r\n", call, b":6\r\n"]
    points, to_server, to_client = play_at_every_split(RedisConnection, chunks)
    check = framing.encode_command(b"SCRIPT", b"EXISTS", SHA)
    assert [(label, reply) for label, _, reply in points] == [
        ("SCRIPT LOAD 11f6ad8e", "x"),
        ("EVALSHA 3fa9c1d2 fetch", "5"),
        ("EVALSHA 3fa9c1d2 fetch", "6"),
    ]
    assert to_server == check + load + check + call + call
    assert to_client.startswith(b"-NOSCRIPT") and to_client.endswith(b"\r\n+x\r\n:5\r\n:6\r\n")


def test_push_is_delivered_after_earlier_intercepted_reply(create_player):
    protocol = create_player(RedisConnection).protocol
    protocol.from_client += b"GET a\r\n"
    protocol.advance()
    protocol.forward()
    protocol.from_server += b">1\r\n+early\r\n:1\r\n>1\r\n+late\r\n"
    assert protocol.advance().stage is Stage.REPLY_INTERCEPTED
    assert protocol.advance() is None and protocol.to_client == b">1\r\n+early\r\n"
    protocol.deliver()
    protocol.advance()
    assert protocol.to_client == b">1\r\n+early\r\n:1\r\n>1\r\n+late\r\n"


edits = st.tuples(
    st.integers(0), st.integers(0), st.integers(0, 3), strings | st.binary(max_size=3)
)


@settings(short_search, max_examples=200)
@given(st.lists(edits, min_size=1, max_size=3))
@example(edits=[(0, 0, 0, b">")])
def test_corrupt_traffic_is_rejected_or_forwarded_unchanged(create_player, corrupt_chunks, edits):
    chunks = corrupt_chunks(SESSION, edits)
    with suppress(ProtocolError):
        _, to_server, to_client = create_player(RedisConnection).play(chunks, [])
        assert b"".join(chunks[::2]).startswith(to_server)
        assert b"".join(chunks[1::2]).startswith(to_client)


names = st.sampled_from(b"EVAL EVALSHA FCALL XREAD XGROUP BLMPOP CONFIG MULTI EXEC TTL".split())


@short_search
@given(
    st.lists(st.tuples(names, st.lists(strings | st.just(b"9"), max_size=4), replies), max_size=4)
)
def test_arbitrary_command_and_reply_are_formatted(create_player, calls):
    player = create_player(RedisConnection)
    for name, arguments, reply in calls:
        player.play([framing.encode_command(name, *arguments), reply], [])
    assert player.protocol.to_client == b"".join(reply for _, _, reply in calls)
