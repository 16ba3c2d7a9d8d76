"""The in-memory backend. One lock makes each call atomic among threads."""

import threading
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from sortedcontainers import SortedDict

from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.records import MAX_TS, Intent, Version


class MemoryBackend:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clock = 0
        self._histories: SortedDict[bytes, SortedDict[int, Version]] = SortedDict()
        self._intents: SortedDict[bytes, Intent] = SortedDict()

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        with self._lock:
            return self._clock, [self._get_row(key, ts) for key, ts in probes]

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        with self._lock:
            matches = (
                (key, commit_ts)
                for key, ts in probes
                for commit_ts in self._iter_timestamps_descending(key, ts)
            )
            return list(islice(matches, limit))

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        with self._lock:
            versioned = islice(self._histories.irange(start, end, (True, False)), limit)
            locked = islice(self._intents.irange(start, end, (True, False)), limit)
            return sorted(set(chain(versioned, locked if with_intents else ())))[:limit]

    def apply(self, change: Change) -> int | None:
        with self._lock:
            if not change.holds(self._clock, lambda key: self._get_row(key, MAX_TS)):
                return None
            clock = change.clock_after(self._clock)
            for key, ts in change.removals:
                if (history := self._histories.get(key)) and history.pop(ts, None) and not history:
                    del self._histories[key]
            for version in change.versions_at(clock):
                if version.key not in self._histories:
                    self._histories[version.key] = SortedDict()
                self._histories[version.key][version.commit_ts] = version
            for key, intent in change.intents.items():
                if intent:
                    self._intents[key] = intent
                else:
                    self._intents.pop(key, None)
            self._clock = clock
            return clock

    def close(self) -> None:
        pass

    def _iter_timestamps_descending(self, key: bytes, ts: int) -> Iterator[int]:
        history = self._histories.get(key)
        return history.irange(maximum=ts, reverse=True) if history else iter(())

    def _get_row(self, key: bytes, ts: int) -> Row:
        visible_ts = next(self._iter_timestamps_descending(key, ts), None)
        version = None if visible_ts is None else self._histories[key][visible_ts]
        return Row(version, self._intents.get(key))
