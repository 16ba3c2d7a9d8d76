"""The trial's state machine, driven by literal statuses and a clock that is a number."""

from dataclasses import dataclass, field

import pytest

from ninelives.harness.execution.state_machine import (
    CommandKind,
    FiniteWorkerState,
    Phase,
    Settings,
    Status,
    TrialStateMachine,
)

RUNNING = Status(finite_workers=FiniteWorkerState.RUNNING)
WAITING = Status(finite_workers=FiniteWorkerState.WAITING)
IDLE_DAEMONS = Status(has_daemons=True)


@dataclass
class FakeOracle:
    is_done: bool = False
    is_busy: bool = False
    horizon_seconds: float = 0
    blocking_seconds: float = 0
    silent_daemons: list = field(default_factory=list)

    def is_work_done(self):
        return self.is_done

    def is_job_running(self):
        return self.is_busy

    def get_lease_seconds(self):
        return 100

    def get_blocking_seconds(self):
        return self.blocking_seconds

    def get_last_timer_seconds(self):
        return 0

    def get_backoff_seconds(self):
        return 0

    def find_silent_daemons(self):
        return self.silent_daemons

    def get_timer_horizon_seconds(self):
        return self.horizon_seconds


def run_machine(status, oracle=None, **settings):
    """Return each command other than waiting, with its time, while nothing else changes."""
    machine = TrialStateMachine(Settings(**settings), oracle or FakeOracle())
    commands = []
    for tick in range(2000):
        command = machine.decide(status._replace(now=tick / 20))
        if command.kind not in (CommandKind.WAIT, CommandKind.SCHEDULE):
            commands.append((tick / 20, command))
        if command.kind.name.startswith("REPORT") or machine.phase is Phase.DONE:
            break
    return machine, commands


def get_names(commands):
    return [(command.phase or command.kind).name for _, command in commands]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["DRAIN", "RECOVERY", "DONE"]),
        ({"has_end_point": True}, ["END_OF_WORK", "DRAIN", "RECOVERY", "DONE"]),
        (
            {"has_warm_up": True},
            ["WITHDRAW_BLOCKING_READS", "WORKLOAD", "DRAIN", "RECOVERY", "DONE"],
        ),
        (
            {"has_warm_up": True, "is_profiling": True},
            ["EXPIRE_BLOCKING_READS", "WAIT_IDLE_TIMEOUT", "DONE"],
        ),
    ],
)
def test_phases_follow_each_other_when_no_worker_is_left(settings, expected):
    assert get_names(run_machine(Status(), **settings)[1]) == expected


def test_scheduler_moves_only_when_workers_are_quiescent():
    machine = TrialStateMachine(Settings(), FakeOracle())
    status = RUNNING._replace(has_points=True)
    assert machine.decide(status._replace(is_quiescent=False)).kind is CommandKind.WAIT
    assert machine.decide(status).kind is CommandKind.SCHEDULE


@pytest.mark.parametrize("is_faulted", [False, True])
def test_running_worker_times_out_and_never_starts_recovery(is_faulted):
    _, commands = run_machine(RUNNING._replace(is_faulted=is_faulted))
    assert [(now, command.kind) for now, command in commands] == [(10, CommandKind.REPORT_TIMEOUT)]


def test_waiting_workers_are_a_deadlock_with_no_fault():
    _, commands = run_machine(WAITING)
    assert [(now, command.kind) for now, command in commands] == [(10, CommandKind.REPORT_DEADLOCK)]


def test_timers_expire_before_a_deadlock_is_reported():
    _, commands = run_machine(WAITING, FakeOracle(horizon_seconds=30, blocking_seconds=3))
    assert get_names(commands) == ["EXPIRE_TIMERS"] * 6 + ["REPORT_DEADLOCK"]
    assert [command.seconds for _, command in commands[:6]] == [3, 3, 4, 8, 16, 32]


def test_polls_with_new_ids_are_a_timeout_and_no_deadlock():
    _, commands = run_machine(WAITING._replace(last_distinct_time=9))
    assert get_names(commands) == ["REPORT_TIMEOUT"]


def test_leases_expire_before_recovery_starts_beside_waiting_workers():
    machine, commands = run_machine(WAITING._replace(is_faulted=True))
    expected = ["EXPIRE_LEASES", "DRAIN", "RECOVERY", "EXPIRE_ASSUMED_LEASES", "REPORT_DEADLOCK"]
    assert get_names(commands) == expected
    assert machine.has_assumed_stall


def test_confirming_trial_waits_the_whole_timeout_before_recovery():
    machine, commands = run_machine(WAITING._replace(is_faulted=True), is_confirming=True)
    assert [now for now, _ in commands[:2]] == [2, 12]
    assert not machine.has_assumed_stall


def test_step_limit_ends_the_trial():
    _, commands = run_machine(RUNNING._replace(step_count=5), max_steps=5)
    assert get_names(commands) == ["REPORT_STEP_LIMIT"]


def test_open_ended_workload_has_no_timeout():
    assert run_machine(RUNNING._replace(is_workload_open_ended=True), is_stepped=False)[1] == []


def test_recovery_advances_time_and_starts_spares_before_its_timeout():
    status = IDLE_DAEMONS._replace(is_faulted=True)
    _, commands = run_machine(status, recovery_seconds=200, has_spares=True)
    assert get_names(commands) == [
        *("DRAIN", "RECOVERY", "ADVANCE_TIME", "ADVANCE_TIME", "START_SPARES", "ADVANCE_TIME"),
        *("WAIT_IDLE_TIMEOUT", "RECORD_RECOVERY_TIMEOUT", "DONE"),
    ]
    assert commands[-2][1].seconds == pytest.approx(330)


def test_time_passes_in_steps_shorter_than_a_lease_with_no_fault():
    _, commands = run_machine(IDLE_DAEMONS)
    assert get_names(commands)[0] == "WAIT_IDLE_TIMEOUT"
    assert {
        command.seconds for _, command in commands if command.kind is CommandKind.ADVANCE_TIME
    } == {50}


def test_recovery_outlasts_the_timeout_of_a_blocking_read():
    _, commands = run_machine(
        IDLE_DAEMONS._replace(is_faulted=True), FakeOracle(blocking_seconds=3600)
    )
    assert commands[-2][1].seconds >= 3600


def test_no_time_is_skipped_while_a_job_runs():
    _, commands = run_machine(IDLE_DAEMONS._replace(is_faulted=True), FakeOracle(is_busy=True))
    assert set(get_names(commands)) == {"RUN_DAEMONS", "REPORT_TIMEOUT"}


def test_work_counts_as_done_only_after_the_fault_is_outlasted():
    status = IDLE_DAEMONS._replace(is_faulted=True)
    assert "ADVANCE_TIME" in get_names(run_machine(status, FakeOracle(is_done=True))[1])
    outlasted = status._replace(has_outlasted_fault=True)
    assert get_names(run_machine(outlasted, FakeOracle(is_done=True))[1]) == [
        "DRAIN",
        "RECOVERY",
        "DONE",
    ]


def test_silent_daemon_is_reported_although_the_work_is_done():
    status = IDLE_DAEMONS._replace(is_faulted=True, has_outlasted_fault=True)
    _, commands = run_machine(status, FakeOracle(is_done=True, silent_daemons=["w1"]))
    now, command = commands[-1]
    assert command.kind is CommandKind.REPORT_SILENT_DAEMONS
    assert now >= 10
