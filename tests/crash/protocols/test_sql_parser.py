"""The classification of SQL statements by their effects."""

import pytest

from ninelives.crash.protocols.postgres.sql import get_sql
from ninelives.crash.protocols.postgres.sql_parser import (
    MAX_PARSED_BYTES,
    StatementKind,
    parse_statements,
)


@pytest.mark.parametrize(
    "sql",
    [
        b"SELECT count(*), pg_catalog.max(n) FROM t WHERE a = 'UPDATE t' -- DELETE FROM t",
        b"/* /* nested */ DELETE FROM t; */ SELECT $a$ ; DELETE FROM t $a$",
        b"WITH a AS (SELECT 1) TABLE a",
        b"BEGIN; SET LOCAL a.b = 1; COMMIT",
        b"ROLLBACK",
    ],
)
def test_plain_read_cannot_write(sql):
    assert {statement.may_write for statement in parse_statements(sql)} == {False}


@pytest.mark.parametrize(
    "sql",
    [
        b"SELECT increment()",
        b"SELECT app.count(n) FROM t",
        b"SELECT * FROM (SELECT n FROM t FOR KEY SHARE) a",
        b"SELECT n FROM t ORDER BY nextval('s')",
        b"SELECT n INTO u FROM t UNION SELECT 1",
        b"WITH a AS (DELETE FROM t RETURNING n) TABLE a",
        b"MERGE INTO t USING u ON true WHEN MATCHED THEN DELETE",
        b"EXPLAIN ANALYZE DELETE FROM t",
        b"EXECUTE a",
        b"CALL a()",
        b"COMMIT PREPARED 'a'",
    ],
)
def test_anything_but_a_plain_read_may_write(sql):
    [statement] = parse_statements(sql)
    assert statement.may_write and not statement.has_hidden_effect


@pytest.mark.parametrize(
    "sql",
    [
        b"LISTEN a",
        b"UNLISTEN *",
        b"SELECT pg_catalog.pg_terminate_backend(pid) FROM t",
        b"DO $$ BEGIN PERFORM PG_NOTIFY('a', 'b'); END $$",
    ],
)
def test_hidden_effect_is_found(sql):
    [statement] = parse_statements(sql)
    assert statement.has_hidden_effect


@pytest.mark.parametrize(
    "sql",
    [
        b"SELECT 'unterminated",
        b"SELECT '\xff'",
        b"SELECT " + b"(" * 15_000 + b"1" + b")" * 15_000,
        b"SELECT 1" + b"+1" * (MAX_PARSED_BYTES // 2 - 4),
        b"SELECT 1" + b"+1" * 1_000_000,
    ],
    ids=["syntax", "encoding", "parentheses", "deepest-tree", "oversized"],
)
def test_unparsable_text_may_have_any_effect(sql):
    [statement] = parse_statements(sql)
    assert (
        statement.kind is StatementKind.OTHER
        and statement.may_write
        and statement.has_hidden_effect
    )


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (b"END", True),
        (b"abort", True),
        (b"/* /* */ */ COMMIT AND CHAIN", True),
        (b"UPDATE t SET n = 1; COMMIT", True),
        (b"ROLLBACK TO SAVEPOINT a", False),
        (b"SELECT '; COMMIT'", False),
        (b"CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END", False),
    ],
)
def test_ends_transaction_follows_the_parse_tree(sql, expected):
    assert get_sql(sql).ends_transaction is expected
