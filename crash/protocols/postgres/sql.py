"""The SQL text of a message, with its classification and label parts computed on first use."""

from functools import cached_property, lru_cache

from ninelives.crash.protocols.postgres import sql_labels
from ninelives.crash.protocols.postgres.sql_parser import (
    ParsedStatement,
    StatementKind,
    parse_statements,
)

# Clients repeat a few hundred texts. Long ones hold literal data and seldom repeat.
_MAX_CACHED_TEXTS = 1024
_MAX_CACHED_BYTES = 16_384

_WRITE_KEYWORDS = (b"INSERT", b"UPDATE", b"DELETE")
_QUERY_KEYWORDS = (b"SELECT", b"WITH", *_WRITE_KEYWORDS)


class Sql:
    """Clients that inline their parameters defeat the cache. The properties that every request
    needs therefore skip the parser when the first keyword already determines their value.
    """

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._keyword = text.lstrip()[:6].upper()
        is_single_statement = b";" not in text.rstrip(b"; \n")
        self._is_single_query = is_single_statement and self._keyword.startswith(_QUERY_KEYWORDS)

    @cached_property
    def statements(self) -> tuple[ParsedStatement, ...]:
        return parse_statements(self.text)

    @cached_property
    def transaction_boundaries(self) -> list[ParsedStatement]:
        if self._is_single_query:
            return []
        return [
            statement
            for statement in self.statements
            if statement.kind in (StatementKind.BEGIN, StatementKind.END)
        ]

    @cached_property
    def ends_transaction(self) -> bool:
        return any(statement.kind is StatementKind.END for statement in self.transaction_boundaries)

    @cached_property
    def takes_snapshot(self) -> bool:
        return self._is_single_query or any(
            statement.takes_snapshot for statement in self.statements
        )

    @cached_property
    def has_deferred_effect(self) -> bool:
        """True if it may have a hidden effect that waits for COMMIT, as LISTEN and NOTIFY do."""
        if self._is_single_query and b"pg_notify" not in self.text.lower():
            return False
        return any(statement.has_hidden_effect for statement in self.statements)

    @cached_property
    def may_set_isolation(self) -> bool:
        return not self._is_single_query and b"isolation" in self.text.lower()

    @cached_property
    def normalized_statements(self) -> tuple[bytes, ...]:
        return sql_labels.normalize_statements(self.text)

    @cached_property
    def primary_statements(self) -> list[bytes]:
        """The normalized statements that a label names in preference to the others."""
        return [text for text in self.normalized_statements if not sql_labels.is_auxiliary(text)]

    @cached_property
    def has_primary_statement(self) -> bool:
        return self._keyword in _WRITE_KEYWORDS or bool(self.primary_statements)

    @cached_property
    def primary_labels(self) -> list[bytes]:
        return list(map(sql_labels.abbreviate_statement, self.primary_statements))

    @cached_property
    def auxiliary_labels(self) -> list[bytes]:
        """The label parts for a point that has no primary statement."""
        visible = [
            statement
            for statement in self.statements
            if statement.takes_snapshot
            or statement.kind not in (StatementKind.BEGIN, StatementKind.SESSION)
        ]
        texts = (
            b"; ".join(sql_labels.normalize_statements(statement.text)) or statement.text
            for statement in visible
        )
        return list(map(sql_labels.abbreviate_statement, texts))


_get_cached_sql = lru_cache(maxsize=_MAX_CACHED_TEXTS)(Sql)


def get_sql(text: bytes) -> Sql:
    return _get_cached_sql(text) if len(text) <= _MAX_CACHED_BYTES else Sql(text)
