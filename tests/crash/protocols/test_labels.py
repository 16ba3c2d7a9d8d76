"""Labels and signatures: which parts of a value are masked, and which are kept."""

import base64
import random
import socket
import uuid

import pytest

from ninelives.crash.protocols.normalization import ValueFormatter
from ninelives.crash.protocols.postgres import sql_labels
from ninelives.crash.protocols.redis import framing
from ninelives.crash.protocols.redis.request import RedisRequest
from ninelives.crash.redaction import Redactor

formatter = ValueFormatter(Redactor("redis://:hunter2-hunter2@localhost"))
HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("job:1", "job:1"),
        ("queue:high_priority_emails_v2", "queue:high_priority_emails_v2"),
        ("OrderConfirmationEmailJob", "OrderConfirmationEmailJob"),
        ("worker:48213", "worker:<id>"),
        (f"worker:{HOST}.7", "worker:<host>.<id>"),
        (f"gen48213@{HOST}", "gen<id>@<host>"),
        ("due:1798901119.25", "due:<time>"),
        ("at 2026-01-02T03:04:05.678Z!", "at <time>!"),
        ("in 0:00:18.158300", "in <time>"),
        ("slot:1:10:30", "slot:1:10:30"),
        ("tâche\x1b[2J\n", "tâche\\x1b[2J\\n"),
    ],
)
def test_format_label_masks_only_ids_hosts_and_times(value, expected):
    assert formatter.format_label(value.encode()) == expected


@pytest.mark.parametrize(
    "generate",
    [
        lambda rng: str(uuid.UUID(bytes=rng.randbytes(16))),
        lambda rng: rng.randbytes(4).hex(),
        lambda rng: rng.randbytes(6).hex(),
        lambda rng: rng.randbytes(16).hex(),
        lambda rng: base64.urlsafe_b64encode(rng.randbytes(24)).decode(),
        lambda rng: base64.b32encode(rng.randbytes(15)).decode(),
    ],
    ids=["uuid", "hex8", "hex12", "hex32", "base64", "base32"],
)
def test_format_label_is_equal_for_all_generated_ids(generate):
    rng = random.Random(1)
    labels = {formatter.format_label(f"job:{generate(rng)}:state".encode()) for _ in range(1000)}
    assert labels == {"job:<id>:state"}


def test_signature_differs_for_counters_and_long_values_but_not_times():
    durations = (b"2e-06", b"1.3e-05", b"0.000121", b"0.000002")
    assert len(set(map(formatter.format_signature, durations))) == 1
    assert formatter.format_signature(b"0.001") != formatter.format_signature(b"0.002")
    assert formatter.format_signature(b"10001") != formatter.format_signature(b"10002")
    assert formatter.format_signature(b"x" * 5000 + b"a") != formatter.format_signature(
        b"x" * 5000 + b"b"
    )
    assert formatter.format_signature(b"1798901119000") == formatter.format_signature(
        b"1798901120500"
    )
    first, other = (rb"\x" + key.hex().encode() for key in (b"run:first", b"run:other"))
    assert formatter.format_signature(first) != formatter.format_signature(other)


@pytest.mark.parametrize(
    "value",
    [
        b"x" * 230 + b"hunter2-hunter2",
        b"amqp://me:hunter2@broker/",
        b"host=db password=hunter2 user=me",
        b'{"password": "a \\" hunter2"}',
        b"ALTER ROLE me PASSWORD $$hunter2$$",
    ],
)
def test_every_format_omits_every_part_of_a_password(value):
    for format_value in (
        formatter.format_display,
        formatter.format_label,
        formatter.format_signature,
    ):
        assert "hunt" not in format_value(value) and "***" in format_value(value)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("brpop low high 5", "BRPOP high low"),
        ("XREADGROUP GROUP g me COUNT 1 STREAMS jobs >", "XREADGROUP jobs"),
        ("XGROUP create jobs g $", "XGROUP CREATE jobs"),
        ("BLMPOP 0 1 jobs LEFT", "BLMPOP jobs"),
        ("DEL e d c b a", "DEL a b c ..."),
        (f"EVALSHA {'ab' * 20} 1 lock 9f8e7d6c5b4a", "EVALSHA abababab lock"),
        ("FCALL claim 0", "FCALL claim"),
    ],
)
def test_redis_label_names_command_and_keys(command, expected):
    assert (
        RedisRequest(framing.encode_command(*command.encode().split()), None).format_label(
            formatter.format_label
        )
        == expected
    )


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (b"SELECT " + b"a_long_column, " * 9 + b"id FROM jobs", b"SELECT ... FROM jobs"),
        (
            b"WITH next AS (SELECT id FROM jobs FOR UPDATE SKIP LOCKED) UPDATE jobs SET n = 1",
            b"WITH next ... UPDATE jobs",
        ),
        (b"DO $$\n  BEGIN PERFORM f( 1 ); END $$", b"DO $$ BEGIN PERFORM f(1); END $$"),
    ],
)
def test_abbreviate_statement_keeps_the_table_name(statement, expected):
    assert sql_labels.abbreviate_statement(statement) == expected
