"""The points of recorded Postgres traffic, however the network segments it."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninelives.crash.protocols.base import ProtocolError
from ninelives.crash.protocols.postgres import values
from ninelives.crash.protocols.postgres.connection import PostgresConnection


def encode_message(kind, body=b""):
    return kind + struct.pack("!I", len(body) + 4) + body


def encode_parse(name, text):
    return encode_message(b"P", b"%b\0%b\0\0\0" % (name, text))


def encode_bind_execute(name, number):
    bind = b"\0%b\0" % name + struct.pack("!HHHIiHH", 1, 1, 1, 4, number, 1, 1)
    return encode_message(b"B", bind) + encode_message(b"E", bytes(5))


def encode_row(number):
    return encode_message(b"D", struct.pack("!HIi", 1, 4, number))


def encode_complete(tag):
    return encode_message(b"C", tag + b"\0")


STARTUP = encode_message(b"", b"\0\3\0\0user\0me\0\0")
TLS = encode_message(b"", struct.pack("!I", 80877103))
GSS = encode_message(b"", struct.pack("!I", 80877104))
SYNC, FLUSH, PARSED, BOUND = (encode_message(kind) for kind in (b"S", b"H", b"1", b"2"))
IDLE = encode_message(b"Z", b"I")
IN_TRANSACTION = encode_message(b"Z", b"T")
INTEGER_COLUMN = encode_message(b"T", b"\0\1n\0" + struct.pack("!IHIHiH", 0, 0, 23, 4, -1, 0))
UPDATE = "UPDATE t SET n = $1 RETURNING n"

SESSION = [
    STARTUP,
    encode_message(b"R", b"\0\0\0\3"),
    encode_message(b"p", b"secret\0"),
    encode_message(b"R", bytes(4)) + encode_message(b"K", bytes(8)) + IDLE,
    encode_parse(b"s", UPDATE.encode()) + encode_message(b"D", b"Ss\0") + FLUSH,
    PARSED + encode_message(b"t", struct.pack("!HI", 1, 23)) + INTEGER_COLUMN,
    encode_message(b"Q", b"BEGIN\0")
    + encode_bind_execute(b"s", 7)
    + SYNC
    + encode_message(b"Q", b"COMMIT\0"),
    encode_complete(b"BEGIN") + IN_TRANSACTION,
    b"",
    BOUND
    + encode_message(b"N", b"Mhi\0\0")
    + encode_row(7)
    + encode_complete(b"UPDATE 1")
    + IN_TRANSACTION,
    b"",
    encode_complete(b"COMMIT") + IDLE + encode_message(b"A", bytes(4) + b"jobs\0\0"),
    encode_bind_execute(b"s", -1) + FLUSH + encode_bind_execute(b"s", 2) + FLUSH + SYNC,
    BOUND + encode_message(b"E", b"C23514\0Mtoo low\0\0"),
    b"",
    IDLE,
    encode_bind_execute(b"s", 8) + FLUSH + SYNC,
    BOUND + encode_row(8) + encode_complete(b"UPDATE 1"),
    b"",
    IDLE,
    encode_message(b"Q", b"COPY t FROM STDIN\0"),
    encode_message(b"G", bytes(3)),
    encode_message(b"d", b"1\n") + encode_message(b"c"),
    encode_complete(b"COPY 1") + IDLE,
    encode_message(b"X"),
]


def test_session_has_the_same_points_at_every_split(play_at_every_split):
    chunks = [GSS + TLS + SESSION[0], *SESSION[1:]]
    points, to_server, to_client = play_at_every_split(PostgresConnection, chunks)
    assert points == [
        (UPDATE, f"{UPDATE} [7]", "(7) UPDATE 1"),
        ("COMMIT (UPDATE t ...)", "COMMIT", "COMMIT"),
        (UPDATE, f"{UPDATE} [-1]", "ERROR 23514: too low"),
        (UPDATE, f"{UPDATE} [8]", "(8) UPDATE 1"),
        ("SYNC (UPDATE t ...)", "SYNC", "OK"),
        ("COPY t FROM STDIN", "COPY t FROM STDIN", "COPY IN"),
        ("COPY DONE (COPY t FROM STDIN)", "COPY DONE (COPY t FROM STDIN)", "COPY 1"),
        ("DISCONNECT", "", ""),
    ]
    assert (to_server, to_client) == (b"".join(SESSION[::2]), b"NN" + b"".join(SESSION[1::2]))


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=2), max_size=2))
def test_any_results_are_framed_at_every_split(play_at_every_split, results):
    chunks = [STARTUP, IDLE]
    for numbers in results:
        chunks.append(encode_parse(b"", b"TABLE t") + encode_bind_execute(b"", 0) + SYNC)
        chunks.append(PARSED + BOUND + INTEGER_COLUMN + b"".join(map(encode_row, numbers)))
        chunks[-1] += encode_complete(b"SELECT") + IDLE
    points, _, _ = play_at_every_split(PostgresConnection, chunks)
    assert [reply for _, _, reply in points] == [
        "".join(f"({number}) " for number in numbers) + "SELECT" for numbers in results
    ]


@pytest.mark.parametrize(
    ("chunks", "expected_text"),
    [
        ([b"GET / HTTP/1.1"], "startup message cannot be"),
        ([encode_message(b"", b"\0\2\0\0")], "protocol 3"),
        ([b"\x16\x03\x01"], "TLS"),
        ([STARTUP, IDLE, encode_message(b"?")], "message kind"),
        ([STARTUP, IDLE, b"Q\0\0\0\3"], "cannot be 3 bytes"),
        ([STARTUP, IDLE, b"Q\x7f\0\0\0"], "oversized"),
        ([STARTUP, b"-ERR unknown"], "message kind"),
    ],
)
def test_malformed_or_unsupported_traffic_raises_protocol_error(
    create_player, chunks, expected_text
):
    with pytest.raises(ProtocolError, match=expected_text):
        create_player(PostgresConnection).play(chunks, [])


def assert_rejected_or_unchanged(create_player, chunks):
    with suppress(ProtocolError):
        _, to_server, to_client = create_player(PostgresConnection).play(chunks, [])
        from_client = b"".join(chunks[::2])
        assert from_client.replace(FLUSH, b"").startswith(to_server.replace(FLUSH, b""))
        assert b"".join(chunks[1::2]).startswith(to_client)


edits = st.builds(
    lambda index, offset, data: (index, offset, len(data), data),
    st.integers(0),
    st.integers(0),
    st.binary(max_size=3),
)


@settings(max_examples=200)
@given(st.lists(edits, min_size=1, max_size=3))
def test_corrupt_traffic_is_rejected_or_forwarded_unchanged(create_player, corrupt_chunks, edits):
    assert_rejected_or_unchanged(create_player, corrupt_chunks(SESSION, edits))


def generate_messages(kinds):
    kind = st.sampled_from([bytes([byte]) for byte in kinds])
    return st.lists(st.builds(encode_message, kind, st.binary(max_size=12)), max_size=6).map(
        b"".join
    )


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(generate_messages(b"BCDEFHPQSdc"), generate_messages(b"12CDEGTZst")), max_size=4
    )
)
def test_arbitrary_messages_are_rejected_or_forwarded_unchanged(create_player, rounds):
    assert_rejected_or_unchanged(
        create_player, [STARTUP, IDLE, *(chunk for pair in rounds for chunk in pair)]
    )


@settings(max_examples=300)
@given(st.sampled_from([16, 20, 701, 1007, 1082, 1184, 1186, 1700, 2950]), st.binary(max_size=30))
def test_convert_to_text_accepts_corrupt_value(type_id, value):
    assert isinstance(values.convert_to_text(value, type_id), bytes)


def encode_execute(text):
    return encode_parse(b"", text) + encode_message(b"B", bytes(8)) + encode_message(b"E", bytes(5))


def encode_replies(*tags):
    return b"".join(PARSED + BOUND + encode_complete(tag) for tag in tags)


def encode_query(text):
    return encode_message(b"Q", text + b"\0")


def get_labels_and_replies(play_at_every_split, *chunks):
    """Also assert that no byte changes, except for the Flush messages that the proxy adds."""
    chunks = [STARTUP, IDLE, *chunks]
    points, to_server, to_client = play_at_every_split(PostgresConnection, chunks, FLUSH)
    assert to_server == b"".join(chunks[::2]).replace(FLUSH, b"")
    assert to_client == b"".join(chunks[1::2])
    return [(label, reply) for label, _, reply in points]


ERROR = encode_message(b"E", b"C22000\0Mbad\0\0")
COPY_IN = encode_message(b"G", bytes(3))
COPY = b"COPY t FROM STDIN"
COPY_DATA = encode_message(b"d", b"1\n")
COPY_DONE = encode_message(b"c")
TRANSACTION = (
    encode_execute(b"BEGIN") + encode_execute(b"DELETE FROM t") + encode_execute(b"COMMIT")
)
TRANSACTION_REPLY = encode_replies(b"BEGIN", b"DELETE 1", b"COMMIT")


def test_each_pipelined_commit_ends_a_point_at_every_split(play_at_every_split):
    chunks = [TRANSACTION * 2 + SYNC, TRANSACTION_REPLY, b"", TRANSACTION_REPLY + IDLE]
    points = get_labels_and_replies(play_at_every_split, *chunks)
    assert points == [("DELETE FROM t; COMMIT", "BEGIN DELETE 1 COMMIT")] * 2


def test_commit_without_sync_is_forwarded_with_flush(create_player):
    _, to_server, _ = create_player(PostgresConnection).play([STARTUP, IDLE, TRANSACTION], [])
    assert to_server == STARTUP + TRANSACTION + FLUSH


def test_commit_skipped_after_error_is_not_a_point_at_every_split(play_at_every_split):
    chunks = [
        TRANSACTION * 2 + SYNC,
        encode_replies(b"BEGIN") + ERROR,
        b"",
        encode_message(b"Z", b"E"),
    ]
    points = get_labels_and_replies(play_at_every_split, *chunks)
    assert points == [("DELETE FROM t; COMMIT", "BEGIN ERROR 22000: bad")]


def test_sync_after_flushed_transaction_keeps_its_label_at_every_split(play_at_every_split):
    chunks = [TRANSACTION + FLUSH, TRANSACTION_REPLY, SYNC, IDLE]
    assert get_labels_and_replies(play_at_every_split, *chunks)[1:] == [
        ("SYNC (DELETE FROM t ...)", "OK")
    ]


def test_sync_that_commits_work_after_a_block_is_a_point_at_every_split(play_at_every_split):
    chunks = [encode_query(b"BEGIN"), encode_complete(b"BEGIN") + IN_TRANSACTION]
    chunks += [encode_execute(b"COMMIT") + encode_execute(b"DELETE FROM t") + FLUSH]
    chunks += [encode_replies(b"COMMIT"), b"", encode_replies(b"DELETE 1"), SYNC, IDLE]
    labels = [label for label, _ in get_labels_and_replies(play_at_every_split, *chunks)]
    assert labels == ["COMMIT", "DELETE FROM t", "SYNC (DELETE FROM t ...)"]


@pytest.mark.parametrize(
    "chunks",
    [
        [encode_query(COPY) + COPY_DATA + COPY_DONE, COPY_IN + encode_complete(b"COPY 1") + IDLE],
        [
            encode_execute(COPY) + SYNC,
            PARSED + BOUND + COPY_IN,
            COPY_DATA + FLUSH + COPY_DATA + COPY_DONE + SYNC,
            encode_complete(b"COPY 1") + IDLE,
        ],
        [
            encode_execute(COPY) + COPY_DATA + COPY_DONE + SYNC,
            PARSED + BOUND + COPY_IN + encode_complete(b"COPY 1") + IDLE,
        ],
    ],
    ids=["simple-pipelined", "extended", "extended-pipelined"],
)
def test_copy_done_is_a_point_at_every_split(play_at_every_split, chunks):
    assert get_labels_and_replies(play_at_every_split, *chunks) == [
        ("COPY t FROM STDIN", "COPY IN"),
        ("COPY DONE (COPY t FROM STDIN)", "COPY 1"),
    ]


@pytest.mark.parametrize("is_error_early", [False, True])
def test_copy_error_is_the_reply_to_copy_done_at_every_split(play_at_every_split, is_error_early):
    chunks = [encode_query(COPY), COPY_IN, COPY_DATA, b"", COPY_DONE, b""]
    chunks[3 if is_error_early else 5] = ERROR + IDLE
    assert get_labels_and_replies(play_at_every_split, *chunks)[1:] == [
        ("COPY DONE (COPY t FROM STDIN)", "ERROR 22000: bad")
    ]


def test_extended_copy_fail_is_a_point_at_every_split(play_at_every_split):
    chunks = [encode_execute(COPY) + SYNC, PARSED + BOUND + COPY_IN]
    chunks += [encode_message(b"f", b"no\0") + SYNC, ERROR + IDLE]
    assert get_labels_and_replies(play_at_every_split, *chunks)[1:] == [
        ("COPY FAIL (COPY t FROM STDIN)", "ERROR 22000: bad")
    ]


def test_terminate_after_unsynced_execute_is_a_separate_point_at_every_split(play_at_every_split):
    chunks = [encode_execute(b"TABLE t") + encode_message(b"X"), encode_replies(b"SELECT 0")]
    points = get_labels_and_replies(play_at_every_split, *chunks)
    assert points == [("TABLE t", "SELECT 0"), ("DISCONNECT", "")]


def get_query_labels(create_player, *texts, status=IDLE):
    chunks = [STARTUP, status]
    for text in texts:
        chunks += [encode_query(text), status]
    points, _, _ = create_player(PostgresConnection).play(chunks, [])
    return [label for label, _, _ in points]


@pytest.mark.parametrize("status", [IDLE, IN_TRANSACTION])
@pytest.mark.parametrize(
    "text",
    [
        b"",
        b";",
        b"-- ping",
        b"BEGIN ISOLATION LEVEL SERIALIZABLE; SET LOCAL lock_timeout = 5",
        b"SAVEPOINT a; RELEASE a; SHOW TimeZone; RESET ALL",
        b"SET application_name = 'a; DELETE FROM t'",
        b"SET application_name = $a$ $$ ; DELETE FROM t $a$",
    ],
)
def test_session_statement_is_never_a_point(create_player, text, status):
    assert get_query_labels(create_player, text, status=status) == []


@pytest.mark.parametrize(
    "text",
    [
        "SELECT 1",
        "select pg_catalog.version()",
        "SELECT t.oid FROM pg_catalog.pg_type t",
        "DEALLOCATE _pg3_0",
        "PREPARE a AS TABLE t",
    ],
)
def test_statement_that_takes_snapshot_is_a_point_only_in_a_transaction(create_player, text):
    assert get_query_labels(create_player, text.encode()) == []
    assert get_query_labels(create_player, text.encode(), status=IN_TRANSACTION) == [text]
    assert get_query_labels(create_player, f"BEGIN; {text}".encode()) == [text]


def test_deallocate_after_the_snapshot_is_not_a_point(create_player):
    labels = get_query_labels(create_player, b"TABLE t", b"DEALLOCATE a", status=IN_TRANSACTION)
    assert labels == ["TABLE t"]


def test_type_catalog_read_after_first_point_is_a_point(create_player):
    labels = get_query_labels(create_player, b"TABLE t", b"SELECT oid FROM pg_type")
    assert labels == ["TABLE t", "SELECT oid FROM pg_type"]


@pytest.mark.parametrize(
    "text",
    [
        b"BEGIN; UPDATE t SET n = 1",
        b"/* BEGIN */ SELECT pg_advisory_lock(1)",
        b"/* /* */ SET */ UPDATE t SET n = 1",
        b"SELECT 1 FROM t FOR UPDATE",
        b"SELECT 2",
        b"SET x = 'a\\'; DELETE FROM t",
        b"SET x = $a$ $$ $a$; DELETE FROM t",
        b"SET TRANSACTION SNAPSHOT 'a'",
        b"SET unparsable",
        b"SET x = '\xff'",
        b"SELECT set_config('a', 'b', true)",
        b"SELECT claim() FROM pg_type",
        b"SELECT n FROM t WHERE EXISTS (SELECT FROM pg_type)",
        b"SELECT n, ' FROM pg_type' FROM t",
        b"WITH gone AS (DELETE FROM t RETURNING 1) SELECT 1 FROM pg_type",
        b"UNLISTEN *",
        b"ROLLBACK TO SAVEPOINT a",
        b"PREPARE TRANSACTION 'x'",
        b"DISCARD ALL",
        b"/* unterminated",
    ],
)
def test_statement_with_possible_effect_is_a_labelled_point(create_player, text):
    [label] = get_query_labels(create_player, text)
    assert label


def test_stored_labels_omit_auxiliary_statements(create_player):
    texts = [b"SELECT set_config('a', 'b', true)"] * 40
    texts += [b"SELECT 1; TABLE t; UNLISTEN *", b"COMMIT"]
    labels = get_query_labels(create_player, *texts, status=IN_TRANSACTION)
    assert labels[40:] == ["TABLE t", "COMMIT (TABLE t)"]
