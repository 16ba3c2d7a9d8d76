"""The conflict rules: pure checks of a key's latest row, shared by the core and by transactions.

The order of the checks is part of the contract, since the first failure is the one reported.
"""

from collections.abc import Sequence

from ninelives.engines.mvcc import errors
from ninelives.engines.mvcc.backend import Row
from ninelives.engines.mvcc.records import Guard, Intent, VersionGuard


def check_distinct(keys: Sequence[bytes]) -> None:
    seen_keys = set()
    for key in keys:
        if key in seen_keys:
            raise errors.DuplicateKeyInBatch(key=key)
        seen_keys.add(key)


def check_batch_keys(keys: Sequence[bytes]) -> None:
    if not keys:
        raise errors.EmptyBatch
    check_distinct(keys)


def check_unlocked(row: Row) -> None:
    if row.intent:
        raise errors.KeyLocked(key=row.intent.key, txn_id=row.intent.txn_id)


def check_writable(row: Row, start_ts: int) -> None:
    """Raise unless `row` is unlocked and unchanged since `start_ts`: the first committer wins."""
    check_unlocked(row)
    if row.version and row.version.commit_ts > start_ts:
        raise errors.WriteConflict(key=row.version.key)


def check_prewrite(row: Row, intent: Intent) -> None:
    """Accept a writable key, or a replay of the intent that the key already has."""
    if row.intent is None or row.intent.txn_id != intent.txn_id:
        check_writable(row, intent.start_ts)
    elif (row.intent.start_ts, row.intent.value) != (intent.start_ts, intent.value):
        raise errors.IntentAlreadyExists(key=intent.key)


def get_own_intent(key: bytes, row: Row, txn_id: int, start_ts: int) -> Intent:
    if row.intent is None:
        raise errors.IntentNotFound(key=key)
    if row.intent.txn_id != txn_id:
        raise errors.TxnIdMismatch(key=key)
    if row.intent.start_ts != start_ts:
        raise errors.StartTsMismatch(key=key)
    return row.intent


def check_after_start(commit_ts: int, start_ts: int) -> None:
    if commit_ts <= start_ts:
        raise errors.InvalidCommitTimestamp(commit_ts=commit_ts, start_ts=start_ts)


def check_min_commit_ts(intent: Intent, commit_ts: int) -> None:
    if intent.min_commit_ts is not None and commit_ts < intent.min_commit_ts:
        raise errors.CommitTsTooEarly(
            key=intent.key, commit_ts=commit_ts, min_commit_ts=intent.min_commit_ts
        )


def check_above_latest(row: Row, commit_ts: int) -> None:
    if (latest := row.version) and commit_ts <= latest.commit_ts:
        raise errors.CommitTsTooOld(
            key=latest.key, commit_ts=commit_ts, latest_commit_ts=latest.commit_ts
        )


def check_unchanged(row: Row, read_ts: int) -> None:
    if (latest := row.version) and latest.commit_ts > read_ts:
        raise errors.GuardFailedNewerVersion(
            key=latest.key, read_ts=read_ts, actual_commit_ts=latest.commit_ts
        )


def check_guard(row: Row, guard: Guard, commit_ts: int) -> None:
    if commit_ts <= guard.read_ts:
        raise errors.InvalidCommitTimestamp(commit_ts=commit_ts, read_ts=guard.read_ts)
    check_unlocked(row)
    check_unchanged(row, guard.read_ts)
    # Nothing is newer than `read_ts`, so the latest version is the one visible there.
    if isinstance(guard, VersionGuard):
        if row.commit_ts != guard.expected_commit_ts:
            raise errors.GuardFailedVersionMismatch(
                key=guard.key, expected=guard.expected_commit_ts, actual=row.commit_ts
            )
    elif row.value != guard.expected_value:
        raise errors.GuardFailedValueMismatch(key=guard.key)
