"""What a pattern masks and what it compares, on literal states."""

import secrets
import uuid
from datetime import UTC, datetime

import pytest

from ninelives.harness.checking.baseline.pattern import StatePattern
from ninelives.harness.checking.baseline.sample import Sample
from ninelives.harness.model.state_dump import StateDump

NOW = 1_800_000_000
DAY = 86_400


def create_sample(tables, now=NOW, seconds=0.1, generated_ids=None, **fields):
    dump = StateDump(**fields)
    for table, rows in tables.items():
        for row in rows:
            dump.add_record(table, "", row)
    return Sample(dump, generated_ids or {}, now, now + seconds)


def learn_pattern(*samples):
    pattern = StatePattern(samples)
    assert not pattern.list_unexplained_groups()
    return pattern


def count_differences(pattern, sample):
    difference = pattern.compare_sample(sample)
    return len(difference.missing), len(difference.unexpected)


def format_time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


@pytest.mark.parametrize(
    "generate_id",
    [lambda: str(uuid.uuid4()), lambda: secrets.token_hex(8), lambda: secrets.token_urlsafe(32)],
)
@pytest.mark.parametrize(
    ("amounts", "expected"),
    [([7, 5, 5], (0, 0)), ([5, 7], (1, 0)), ([5, 5, 5, 7], (0, 1)), ([5, 5, 14], (1, 1))],
)
def test_generated_ids_hide_no_lost_duplicated_or_changed_row(generate_id, amounts, expected):
    def create_orders(amounts):
        rows = [{"id": generate_id(), "note": f"{generate_id()} paid {n}"} for n in amounts]
        return create_sample({"orders": rows})

    pattern = learn_pattern(create_orders([5, 5, 7]), create_orders([5, 5, 7]))
    assert count_differences(pattern, create_orders(amounts)) == expected
    assert not pattern.list_unknown_fields()


def test_varying_value_in_one_row_masks_no_other_row():
    def create_settings(pid, total):
        return create_sample(
            {"settings": [{"name": "pid", "n": pid}, {"name": "total", "n": total}]}
        )

    pattern = learn_pattern(create_settings(101, 30), create_settings(102, 30))
    assert count_differences(pattern, create_settings(103, 30)) == (0, 0)
    assert count_differences(pattern, create_settings(103, 60)) == (1, 1)
    assert pattern.list_unknown_fields() == ["settings.n"]


@pytest.mark.parametrize("value", [str(uuid.UUID(int=1)), "2020-01-01", "1700000001"])
def test_constant_that_looks_generated_is_compared(value):
    sample = create_sample({"rows": [value]})
    other = create_sample({"rows": [value[:-1] + "2"]})
    assert count_differences(learn_pattern(sample, sample), other) == (1, 1)


@pytest.mark.parametrize("format_value", [format_time, float, lambda seconds: int(seconds * 1000)])
def test_deadline_that_is_extended_twice_or_unset_differs(format_value):
    def create_plan(now, days):
        ends_at = days and format_value(now + days * DAY)
        return create_sample({"plans": [{"ends_at": ends_at}]}, now)

    pattern = learn_pattern(create_plan(NOW, 30), create_plan(NOW + 0.25, 30))
    assert count_differences(pattern, create_plan(NOW + 500, 30)) == (0, 0)
    assert count_differences(pattern, create_plan(NOW + 500, 60)) == (1, 1)
    assert count_differences(pattern, create_plan(NOW + 500, None)) == (1, 1)


@pytest.mark.parametrize("length", [len("2027-01-15"), len("2027-01-15T08:00")])
def test_present_time_of_coarse_clock_is_masked(length):
    def create_log(written_at, seconds=0.1):
        return create_sample({"log": [format_time(written_at)[:length]]}, seconds=seconds)

    pattern = learn_pattern(create_log(NOW), create_log(NOW))
    assert count_differences(pattern, create_log(NOW + DAY, seconds=DAY)) == (0, 0)
    assert count_differences(pattern, create_log(NOW + DAY)) == (1, 1)


def test_reference_to_other_parent_or_to_none_differs():
    def create_orders(parent_index):
        ids = [str(uuid.uuid4()) for _ in range(3)]
        orders = [{"id": ids[0], "name": "a"}, {"id": ids[1], "name": "b"}]
        tables = {"orders": orders, "lines": [{"order": ids[parent_index]}]}
        return create_sample(tables, key_columns={"orders": "id"})

    pattern = learn_pattern(create_orders(0), create_orders(0))
    aspects = [pattern.compare_sample(create_orders(index)).aspect for index in range(3)]
    assert aspects == ["", "references", "references"]


def test_id_of_each_process_may_change_after_restart():
    def create_rows(*run_ids):
        return create_sample({"rows": [{"run": run_id} for run_id in run_ids]})

    first, second, third, fourth = (str(uuid.uuid4()) for _ in range(4))
    pattern = learn_pattern(create_rows(first, first), create_rows(second, second))
    assert count_differences(pattern, create_rows(third, fourth)) == (0, 0)


def test_serial_id_is_masked_only_if_workers_generated_it():
    def create_accounts(balances):
        return create_sample(
            {"accounts": [{"id": key, "balance": value} for key, value in balances.items()]},
            generated_ids={"ids": range(3, max(balances) + 1)},
            sequence_columns={("accounts", "id"): "ids"},
        )

    sample = create_accounts({1: 90, 2: 110, 3: 0})
    pattern = learn_pattern(sample, sample)
    assert count_differences(pattern, create_accounts({1: 90, 2: 110, 5: 0})) == (0, 0)
    assert count_differences(pattern, create_accounts({1: 110, 2: 90, 3: 0})) == (2, 2)


def test_order_counts_unless_it_varies_with_no_fault():
    def create_list(*items):
        sample = create_sample({})
        for position, item in enumerate(items):
            sample.dump.add_record("key", "jobs", item, position)
        return sample

    ordered = learn_pattern(create_list(1, 2, 3), create_list(1, 2, 3))
    assert ordered.compare_sample(create_list(3, 2, 1)).aspect == "order"
    unordered = learn_pattern(create_list(1, 2, 3), create_list(2, 1, 3))
    assert count_differences(unordered, create_list(3, 2, 1)) == (0, 0)
    assert count_differences(unordered, create_list(2, 2, 3)) == (1, 1)


def test_key_may_expire_in_longer_trial_but_must_not_lose_its_ttl():
    def create_cache(ttl_seconds):
        sample = create_sample({})
        sample.dump.add_record("key", "cache", 1, ttl_seconds=ttl_seconds)
        return sample

    pattern = learn_pattern(create_cache(30), create_cache(29))
    assert count_differences(pattern, create_sample({}, seconds=31)) == (0, 0)
    assert count_differences(pattern, create_sample({})) == (1, 0)
    assert count_differences(pattern, create_cache(None)) == (1, 1)


def test_varying_row_count_is_unexplained():
    samples = [create_sample({"rows": [1]}), create_sample({"rows": [1, 2]})]
    assert StatePattern(samples).list_unexplained_groups() == ["rows"]
