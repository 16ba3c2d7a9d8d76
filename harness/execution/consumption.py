"""Detects a daemon that no longer requests work. Pure.

Other workers can do the job of one that is alive but hung, so `until` does not show it. A daemon is
compared only with its own earlier traffic: one that polled has to poll again, and one that
subscribed has to have an open subscription.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

MIN_POLL_COUNT = 2  # An idle request that occurs only once may be part of the start.

_SUBSCRIPTION_LABEL = re.compile(r"[PS]?SUBSCRIBE\b|LISTEN\b", re.IGNORECASE)


class ConsumerRequest(Protocol):
    @property
    def worker(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def command_label(self) -> str: ...
    @property
    def is_connection_open(self) -> bool: ...


@dataclass
class _Consumer:
    poll_counts: Counter[str] = field(default_factory=Counter)
    subscriptions: list[ConsumerRequest] = field(default_factory=list)
    recent_labels: set[str] = field(default_factory=set)  # Since its work, a fault or an advance.
    is_watched: bool = False
    may_be_standby: bool = False  # Since the fault it has read something new, such as a lost lead.


class ConsumptionMonitor:
    def __init__(self) -> None:
        self.has_seen_subscription = False
        self._consumers: defaultdict[str, _Consumer] = defaultdict(_Consumer)
        self._dequeue_labels: set[str] = set()

    def share_poll_counts(self, name: str, poll_counts: Counter[str]) -> None:
        """Count the polls of `name` in `poll_counts`, which may have those of an earlier trial."""
        poll_counts.update(self._consumers[name].poll_counts)
        self._consumers[name].poll_counts = poll_counts

    def remove_worker(self, name: str) -> None:
        self._consumers.pop(name, None)

    def add_request(self, request: ConsumerRequest) -> None:
        consumer = self._consumers[request.worker]
        consumer.recent_labels.add(request.label)
        if _SUBSCRIPTION_LABEL.match(request.command_label):
            self.has_seen_subscription = True
            open_subscriptions = [
                previous for previous in consumer.subscriptions if previous.is_connection_open
            ]
            consumer.subscriptions = [*open_subscriptions, request]

    def add_poll(self, request: ConsumerRequest) -> None:
        self._consumers[request.worker].poll_counts[request.label] += 1

    def add_work(self, request: ConsumerRequest, is_dequeue: bool, is_read: bool) -> None:
        consumer = self._consumers[request.worker]
        consumer.recent_labels.clear()
        consumer.may_be_standby |= consumer.is_watched and is_read
        if is_dequeue:
            self._dequeue_labels.add(request.label)

    def watch_workers(self, names: Iterable[str]) -> None:
        for name in names:
            self._consumers[name].is_watched = True
            self._consumers[name].recent_labels.clear()

    def forget_recent_requests(self) -> None:
        for consumer in self._consumers.values():
            consumer.recent_labels.clear()

    def stop_watching(self) -> None:
        for consumer in self._consumers.values():
            consumer.is_watched = False

    def has_subscription(self, name: str) -> bool:
        consumer = self._consumers.get(name, _Consumer())
        return any(request.is_connection_open for request in consumer.subscriptions)

    def has_subscriber(self) -> bool:
        return any(map(self.has_subscription, self._consumers))

    def is_silent(self, name: str, blocked_labels: Collection[str]) -> bool:
        consumer = self._consumers.get(name)
        if consumer is None or not consumer.is_watched:
            return False
        labels = {*consumer.recent_labels, *blocked_labels}
        polls = {label for label, count in consumer.poll_counts.items() if count >= MIN_POLL_COUNT}
        dequeues = set() if consumer.may_be_standby else polls & self._dequeue_labels
        if dequeues:  # A heartbeat thread can outlive the consumer.
            return not dequeues & labels
        if consumer.subscriptions:
            return not (self.has_subscription(name) or labels)
        return bool(polls) and not labels
