"""Learns from repetitions of one fault-free schedule what may vary in a group of records.

A rule is as narrow as the repetitions allow: it applies to one token of one field, and only in the
records that agree in every field that never varies. So a table of settings may hold a pid in one
row, and a total that is compared exactly in the next.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ninelives.harness.checking.baseline.sample import (
    Group,
    Interval,
    ParsedRecord,
    Sample,
    Symbol,
)
from ninelives.harness.checking.baseline.tokens import Text, is_long_token
from ninelives.harness.model.state_dump import StateRecord

# By how much a varying time may be further in the future or the past than in any repetition.
_TIME_TOLERANCE_SECONDS = 10
_MAX_ID_LENGTH = 128  # A longer token is encoded content.
_EMPTY_TEMPLATES = ("None", '""')


class _Kind(StrEnum):
    TIME = "<time>"
    ID = "<id>"
    UNKNOWN = "<any>"


@dataclass(frozen=True)
class _TokenRule:
    kind: _Kind
    constants: frozenset[str] = frozenset()  # In every repetition, and hence compared.
    sequence: str = ""
    time_offsets: frozenset[Interval] = frozenset()

    def matches_token(self, token: str, sample: Sample) -> bool:
        if token in self.constants:
            return False
        if self.sequence:
            return sample.is_generated(token, self.sequence)
        if self.kind is _Kind.TIME:
            if not self.time_offsets:
                return sample.is_current_time(token)
            offset = sample.get_time_offset(token)
            return offset is not None and any(
                offset.overlaps(other, _TIME_TOLERANCE_SECONDS) for other in self.time_offsets
            )
        return self.kind is _Kind.UNKNOWN or is_long_token(token)


class NormalRecord(NamedTuple):
    source: StateRecord
    group: Group
    content: Hashable  # Equal for records that differ only in what may vary.
    position: int | None
    symbols: Sequence[tuple[str, Symbol]]  # The masked ids, by path.

    @property
    def shape(self) -> Hashable:
        return self.group, self.content, self.position


class GroupRules:
    def __init__(self, group: Group, samples: Sequence[Sample], is_ordered: bool) -> None:
        self.unknown_paths: set[str] = set()  # Fields that vary, but hold no id or time.
        self._group = group
        self._samples = samples
        self._is_ordered = is_ordered
        self._opaque_fields: set[Hashable] = set()
        self._token_rules: dict[Hashable, _TokenRule] = {}
        self._varying_paths = self._find_varying_paths()
        for (signature, path), texts in self._collect_varying_texts().items():
            self._learn_field(signature, path, texts)
        self.explains_samples = _are_equal_multisets(
            [record.shape for record in self.normalize_records(sample)] for sample in samples
        )

    def normalize_records(self, sample: Sample) -> list[NormalRecord]:
        records = sample.groups.get(self._group, ())
        return [self._normalize_record(record, sample) for record in records]

    def _normalize_record(self, record: ParsedRecord, sample: Sample) -> NormalRecord:
        signature = self._get_signature(record)
        symbols = list(record.symbols)
        content: list[Hashable] = []
        for path, text in record.fields:
            if path not in self._varying_paths:
                content.append((path, text))
            elif (signature, path) in self._opaque_fields:
                content.append((path, text.template in _EMPTY_TEMPLATES))
            else:
                tokens = list(text.tokens)
                for index, token in enumerate(tokens):
                    rule = self._token_rules.get((signature, path, text.template, index))
                    if rule and rule.matches_token(token, sample):
                        tokens[index] = rule.kind
                        if rule.kind is _Kind.ID:
                            value = str(int(token)) if rule.sequence else token
                            symbols.append((path, (rule.sequence, value)))
                content.append((path, text.template, *tokens))
        return NormalRecord(record.source, self._group, tuple(content), signature[0], symbols)

    def _get_signature(self, record: ParsedRecord) -> tuple[int | None, Hashable]:
        fields = tuple(field for field in record.fields if field[0] not in self._varying_paths)
        return record.source.position if self._is_ordered else None, fields

    def _find_varying_paths(self) -> set[str]:
        counts = [
            Counter(
                field for record in sample.groups.get(self._group, ()) for field in record.fields
            )
            for sample in self._samples
        ]
        return {
            path
            for sample, own_counts in zip(self._samples, counts, strict=True)
            for (path, text), count in own_counts.items()
            if any(other[path, text] != count for other in counts)
            # A coarse clock can have shown the same time in each repetition.
            or any(map(sample.is_current_time, text.tokens))
        }

    def _collect_varying_texts(self) -> dict[tuple[Hashable, str], list[list[Text]]]:
        """Return the texts of each sample, by signature and path."""
        texts: dict[tuple[Hashable, str], list[list[Text]]]
        texts = defaultdict(lambda: [[] for _ in self._samples])
        for index, sample in enumerate(self._samples):
            for record in sample.groups.get(self._group, ()):
                signature = self._get_signature(record)
                for path, text in record.fields:
                    if path in self._varying_paths:
                        texts[signature, path][index].append(text)
        return texts

    def _learn_field(self, signature: Hashable, path: str, texts: list[list[Text]]) -> None:
        if not _are_equal_multisets([text.template for text in own] for own in texts):
            self._opaque_fields.add((signature, path))
            self.unknown_paths.add(path)
            return
        tokens: dict[tuple[str, int], list[list[str]]] = defaultdict(lambda: [[] for _ in texts])
        for sample_index, own_texts in enumerate(texts):
            for text in own_texts:
                for index, token in enumerate(text.tokens):
                    tokens[text.template, index][sample_index].append(token)
        for location, values in tokens.items():
            if rule := _learn_token_rule(list(zip(self._samples, values, strict=True))):
                self._token_rules[signature, path, *location] = rule
                if rule.kind is _Kind.UNKNOWN:
                    self.unknown_paths.add(path)


def learn_group_rules(group: Group, samples: Sequence[Sample]) -> GroupRules:
    """The order of the records counts, unless ignoring it explains the samples better."""
    ordered = GroupRules(group, samples, is_ordered=True)
    if ordered.explains_samples and not ordered.unknown_paths:
        return ordered
    candidates = (ordered, GroupRules(group, samples, is_ordered=False))
    return min(candidates, key=lambda rules: (not rules.explains_samples, len(rules.unknown_paths)))


def _learn_token_rule(observations: Sequence[tuple[Sample, list[str]]]) -> _TokenRule | None:
    """`observations` has each sample's tokens at one location. Return None if they are constant."""
    first_sample, first_tokens = observations[0]
    common = frozenset(first_tokens).intersection(*(tokens for _, tokens in observations))
    constants = frozenset(token for token in common if not first_sample.is_current_time(token))
    if _are_equal_multisets(tokens for _, tokens in observations):
        return None if constants == common else _TokenRule(_Kind.TIME, constants)
    for sequence in first_sample.generated_ids:
        if _are_equal_multisets(
            [_get_rank(token, sequence, sample) for token in tokens]
            for sample, tokens in observations
        ):
            return _TokenRule(_Kind.ID, sequence=sequence)
    varying = [
        (sample, [token for token in tokens if token not in constants])
        for sample, tokens in observations
    ]
    if offsets := _find_time_offsets(varying):
        return _TokenRule(_Kind.TIME, constants, time_offsets=offsets)
    if all(_is_id(token) for _, tokens in varying for token in tokens):
        return _TokenRule(_Kind.ID, constants)
    return _TokenRule(_Kind.UNKNOWN)


def _get_rank(token: str, sequence: str, sample: Sample) -> int | str:
    if sample.is_generated(token, sequence):
        return sample.generated_ids[sequence].index(int(token))
    return token


def _find_time_offsets(observations: Sequence[tuple[Sample, list[str]]]) -> frozenset[Interval]:
    """Return none unless each sample has times that are equally far from its own present."""
    offset_lists = []
    for sample, tokens in observations:
        offsets = [offset for token in tokens if (offset := sample.get_time_offset(token))]
        if len(offsets) != len(tokens) or len(tokens) != len(observations[0][1]):
            return frozenset()
        offset_lists.append(sorted(offsets))
    agree = all(
        offset.overlaps(other, _TIME_TOLERANCE_SECONDS)
        for offsets in offset_lists
        for offset, other in zip(offsets, offset_lists[0], strict=True)
    )
    return frozenset().union(*offset_lists) if agree else frozenset()


def _is_id(token: str) -> bool:
    return is_long_token(token) and len(token) <= _MAX_ID_LENGTH and not {".", ":"} & set(token)


def _are_equal_multisets(collections: Iterable[Iterable[Hashable]]) -> bool:
    first, *others = map(Counter, collections)
    return all(other == first for other in others)
