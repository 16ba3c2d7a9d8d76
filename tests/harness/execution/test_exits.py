"""Which exits a fault explains."""

import psycopg
import pytest
import redis

from ninelives.harness.execution.exits import (
    CONNECTION_ERRORS,
    EXPIRY_ERRORS,
    ExitKind,
    classify_exit,
    parse_traceback,
)
from ninelives.workers.exit_report import create_exit_report


class JobFailedError(Exception):
    pass


def raise_in_handler(error):
    error.__context__ = redis.ConnectionError()
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (redis.ConnectionError(), ExitKind.CAUSED_BY_FAULT),
        (psycopg.errors.AdminShutdown(), ExitKind.CAUSED_BY_FAULT),
        (ExceptionGroup("", [ConnectionResetError()]), ExitKind.CAUSED_BY_FAULT),
        (raise_in_handler(JobFailedError()), ExitKind.CAUSED_BY_FAULT),
        (raise_in_handler(AttributeError()), ExitKind.EXCEPTION),
        (ExceptionGroup("", [ConnectionResetError(), KeyError()]), ExitKind.EXCEPTION),
        (psycopg.errors.UniqueViolation(), ExitKind.EXCEPTION),
        (psycopg.errors.DiskFull(), ExitKind.EXCEPTION),
        (psycopg.OperationalError(), ExitKind.CAUSED_BY_FAULT),
        (redis.exceptions.LockNotOwnedError(), ExitKind.EXCEPTION),
        (ExceptionGroup("", [ExceptionGroup("", [AssertionError()])]), ExitKind.ASSERTION),
        (pytest.fail.Exception("no"), ExitKind.ASSERTION),
        (psycopg.errors.DeadlockDetected(), ExitKind.DEADLOCK),
    ],
)
def test_exception_after_a_lost_connection(error, expected):
    exceptions = create_exit_report(error).exceptions
    assert classify_exit(1, exceptions, [CONNECTION_ERRORS]) is expected


def test_expired_lock_is_explained_only_by_a_pause():
    exceptions = create_exit_report(redis.exceptions.LockNotOwnedError()).exceptions
    assert classify_exit(1, exceptions, [EXPIRY_ERRORS]) is ExitKind.CAUSED_BY_FAULT
    assert classify_exit(1, exceptions, []) is ExitKind.EXCEPTION


@pytest.mark.parametrize("exit_code", [-11, 139])
def test_no_fault_explains_a_signal(exit_code):
    assert classify_exit(exit_code, [], [CONNECTION_ERRORS, EXPIRY_ERRORS]) is ExitKind.SIGNAL


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ("redis.exceptions.ConnectionError: closed", ExitKind.CAUSED_BY_FAULT),
        ("AttributeError: 'Redis' object has no attribute 'retyr'", ExitKind.EXCEPTION),
        ("psycopg.errors.AdminShutdown: terminating connection", ExitKind.CAUSED_BY_FAULT),
        ("shop.JobError: the socket was closed", ExitKind.CAUSED_BY_FAULT),
        ("psycopg.errors.UniqueViolation: duplicate key", ExitKind.EXCEPTION),
        ("FileNotFoundError: [Errno 2] No such file or directory", ExitKind.EXCEPTION),
        ("AssertionError", ExitKind.ASSERTION),
    ],
)
def test_traceback_of_a_command_after_a_lost_connection(last_line, expected):
    exceptions = parse_traceback(["Traceback (most recent call last):", last_line], 1)
    assert classify_exit(1, exceptions, [CONNECTION_ERRORS]) is expected
