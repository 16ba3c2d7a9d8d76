"""`Worker.role` and `Worker.producer`: their defaults, and what depends on them."""

import pytest

from ninelives import Scenario, Worker
from ninelives.harness.stress.runner import select_proxied_workers


def create_scenario(*workers, **fields):
    return Scenario(store="redis", workers=workers, **fields)


def test_drop_reply_proxies_one_looping_worker_of_each_task_by_default():
    scenario = create_scenario(*(Worker(task, lifetime="loop") for task in (print, print, repr)))
    assert select_proxied_workers(scenario, ["drop-reply"]) == {"w2", "w3"}


def test_drop_reply_proxies_one_looping_worker_of_each_explicit_role():
    workers = (Worker(print, lifetime="loop", role=role) for role in ("reader", "writer", "writer"))
    assert select_proxied_workers(create_scenario(*workers), ["drop-reply"]) == {"w1", "w3"}


@pytest.mark.parametrize(
    ("warm_up", "producer", "expected"),
    [(False, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_explicit_producer_overrides_the_default(warm_up, producer, expected):
    workers = (Worker(print, producer=producer), Worker(repr, lifetime="forever"))
    scenario = create_scenario(*workers, warm_up=warm_up)
    assert [worker.producer for worker in scenario.main_workers] == [expected, False]
