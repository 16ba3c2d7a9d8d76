"""The store's exceptions. An operation that raises any but `BackendError` changes nothing."""


class MvccError(Exception):
    """`name` is the error's portable name. `fields` holds the keys and timestamps involved."""

    def __init__(self, *message: str, **fields: bytes | int | None) -> None:
        super().__init__(*message)
        self.fields = fields

    @property
    def name(self) -> str:
        return type(self).__name__

    def __str__(self) -> str:
        details = [f"{name}={value!r}" for name, value in self.fields.items()]
        return ", ".join([*self.args, *details]) or self.name


class BackendError(MvccError):
    """The store failed. A write that raises this may have taken effect, or may do so later."""

    @property
    def name(self) -> str:
        return "Backend"


class OutcomeForgotten(MvccError):
    """The transaction is below the safe point, so its outcome is no longer stored."""


class Decode(MvccError):
    """The bytes are not a valid record."""


class Conflict(MvccError):
    """The operation conflicts with another transaction. A retry may succeed."""


class KeyLocked(Conflict):
    """The key has another transaction's intent."""


class WriteConflict(Conflict):
    """The key has a version newer than the writer's snapshot."""


class GuardFailedNewerVersion(Conflict):
    """A key that was read has changed since."""


class GuardFailedVersionMismatch(Conflict):
    """The version that was read is not the expected one."""


class GuardFailedValueMismatch(Conflict):
    """The value that was read is not the expected one."""


class SnapshotTooOld(Conflict):
    """The safe point has passed the transaction's snapshot."""


class Fenced(Conflict):
    """The transaction has been settled, and can no longer write."""


class InvalidArgument(MvccError, ValueError):
    """A key, value or number of the wrong type, or beyond its limit."""


class TransactionClosed(MvccError):
    """The transaction was used after `commit` or `abort`."""


class EmptyBatch(MvccError):
    """The batch has no writes."""


class NoReadGuards(MvccError):
    """The guarded batch has no guards."""


class DuplicateKeyInBatch(MvccError):
    """The batch names a key twice."""


class IntentAlreadyExists(MvccError):
    """The transaction has an intent on the key with another `start_ts` or value."""


class PartialBatchReplay(MvccError):
    """Some of the batch's intents are stored already, but not all."""


class IntentNotFound(MvccError):
    """The key has no intent to commit."""


class TxnIdMismatch(MvccError):
    """The key's intent belongs to another transaction."""


class StartTsMismatch(MvccError):
    """The key's intent has another `start_ts`."""


class InvalidCommitTimestamp(MvccError):
    """`commit_ts` is not above the timestamp of the reads."""


class CommitTsTooEarly(MvccError):
    """`commit_ts` is below the intent's `min_commit_ts`."""


class DuplicateCommitTimestamp(MvccError):
    """The key's latest version has this `commit_ts`."""


class CommitTsTooOld(MvccError):
    """`commit_ts` is not above the key's latest version."""


class InvalidGcBudget(MvccError):
    """`max_keys` or `max_versions` is 0."""


class InvalidKeyGcBudget(MvccError):
    """`max_versions_examined` is 0."""
