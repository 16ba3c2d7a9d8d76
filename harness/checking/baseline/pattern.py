"""The final state of one fault-free schedule, and the difference of another state from it.

A masked id still ties records together: one that is a record's key stands for that record's
content, so a row that refers to another parent, or to none, is a difference.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ninelives.harness.checking.baseline.rules import GroupRules, NormalRecord, learn_group_rules
from ninelives.harness.checking.baseline.sample import Group, Sample, Symbol
from ninelives.harness.checking.baseline.tokens import TOKEN_MARK
from ninelives.harness.model.state_dump import StateRecord

# How many references are followed from a record. A wrong one already shows after the first, unless
# both targets have equal content.
_REFERENCE_DEPTH = 3


class Difference(NamedTuple):
    missing: Sequence[NormalRecord] = ()
    unexpected: Sequence[NormalRecord] = ()
    aspect: str = ""  # What differs, if the records' own content does not.

    @property
    def record_count(self) -> int:
        return len(self.missing) + len(self.unexpected)

    @property
    def summary(self) -> Hashable:
        """Equal for two trials that differ in the same way, whatever ids they have generated."""
        missing = frozenset(record.shape for record in self.missing)
        return missing, frozenset(Counter(record.group for record in self.unexpected).items())

    @property
    def groups(self) -> set[Group]:
        return {record.group for record in (*self.missing, *self.unexpected)}


class StatePattern:
    def __init__(self, samples: Sequence[Sample]) -> None:
        """`samples` are from repetitions of one schedule."""
        self.samples = samples
        groups = dict.fromkeys(group for sample in samples for group in sample.groups)
        self._rules = {group: learn_group_rules(group, samples) for group in groups}
        self._expected = self._normalize_sample(samples[0])
        self._key_paths = self._find_key_paths()
        self._compares_references = True
        # Ids that repetitions tie together in different ways say nothing.
        self._compares_references = not any(
            self.compare_sample(sample).aspect for sample in samples[1:]
        )

    def list_unexplained_groups(self) -> list[str]:
        """Name the groups whose records differ between the samples, whatever is masked."""
        items = self._rules.items()
        return [_format_group(group) for group, rules in items if not rules.explains_samples]

    def list_unknown_fields(self) -> list[str]:
        """Name the fields that are masked although they hold no id or time."""
        return [
            (_format_group(group) + (path if path.startswith((".", "[")) else "")).replace(
                TOKEN_MARK, "*"
            )
            for group, rules in self._rules.items()
            for path in sorted(rules.unknown_paths)
        ]

    def compare_sample(self, sample: Sample) -> Difference:
        actual = self._normalize_sample(sample)
        absent = _subtract_records(self._expected, actual, _get_content)
        expired = {id(record) for record in absent if self._may_have_expired(record.source, sample)}
        expected = [record for record in self._expected if id(record) not in expired]
        difference = _compare_records(expected, actual, _get_content, "")
        if not difference.record_count:
            difference = _compare_records(expected, actual, lambda record: record.shape, "order")
        if not difference.record_count and self._compares_references:
            colors = self._color_records(expected) | self._color_records(actual)
            difference = _compare_records(expected, actual, lambda r: colors[id(r)], "references")
        return difference if difference.record_count else Difference()

    def _normalize_sample(self, sample: Sample) -> list[NormalRecord]:
        return [
            record
            for group in sample.groups
            for record in (
                self._rules.get(group) or GroupRules(group, self.samples, is_ordered=True)
            ).normalize_records(sample)
        ]

    def _may_have_expired(self, record: StateRecord, sample: Sample) -> bool:
        """A fault can make a trial last for longer than a TTL."""
        elapsed_seconds = sample.ended_at - sample.started_at
        return record.ttl_seconds is not None and record.ttl_seconds <= elapsed_seconds

    def _find_key_paths(self) -> dict[Group, str]:
        """Leave out a group in which keys share an id: a restarted worker may pick a new one."""
        paths = {group: self.samples[0].get_key_path(group.collection) for group in self._rules}
        keys: dict[tuple[Group, Symbol], set[str]] = defaultdict(set)
        for record in self._expected:
            for path, symbol in record.symbols:
                if path == paths[record.group]:
                    keys[record.group, symbol].add(record.source.key)
        shared_groups = {group for (group, _), names in keys.items() if len(names) > 1}
        return {group: path for group, path in paths.items() if group not in shared_groups}

    def _color_records(self, records: Sequence[NormalRecord]) -> dict[int, int]:
        """Return, by the `id` of each record, a hash of it and of the records that it refers to."""
        colors = {id(record): hash(record.shape) for record in records}
        linked = [record for record in records if record.symbols]
        for _ in range(_REFERENCE_DEPTH):
            targets: dict[Symbol, list[int]] = defaultdict(list)
            for record in linked:
                for path, symbol in record.symbols:
                    if path == self._key_paths.get(record.group):
                        targets[symbol].append(colors[id(record)])
            symbol_colors = {symbol: hash(tuple(sorted(own))) for symbol, own in targets.items()}
            for record in linked:
                references = [symbol_colors.get(symbol) for _, symbol in record.symbols]
                colors[id(record)] = hash((colors[id(record)], *references))
        return colors


def iter_difference_lines(difference: Difference) -> Iterator[tuple[str, str]]:
    """Yield a label and a record, with the records of one key or table next to each other."""
    entries = [("missing", record.source) for record in difference.missing]
    entries += [("unexpected", record.source) for record in difference.unexpected]
    for label, record in sorted(entries, key=lambda entry: (entry[1].collection, entry[1].key)):
        name = " ".join(filter(None, (record.collection, record.key)))
        position = "" if record.position is None else f" #{record.position + 1}"
        ttl = "" if record.ttl_seconds is None else " (with a TTL)"
        yield label, f"{name}{position}{ttl}: {record.value}"


def _format_group(group: Group) -> str:
    return " ".join(filter(None, group)).replace(TOKEN_MARK, "*")


def _get_content(record: NormalRecord) -> Hashable:
    return record.group, record.content


def _compare_records(
    expected: Sequence[NormalRecord],
    actual: Sequence[NormalRecord],
    get_identity: Callable[[NormalRecord], Hashable],
    aspect: str,
) -> Difference:
    missing = _subtract_records(expected, actual, get_identity)
    return Difference(missing, _subtract_records(actual, expected, get_identity), aspect)


def _subtract_records(
    records: Sequence[NormalRecord],
    others: Sequence[NormalRecord],
    get_identity: Callable[[NormalRecord], Hashable],
) -> list[NormalRecord]:
    counts = Counter(map(get_identity, others))
    remainder = []
    for record in records:
        counts[identity := get_identity(record)] -= 1
        if counts[identity] < 0:
            remainder.append(record)
    return remainder
