"""Follows one process's transactions on one SQLite database, from its file locks. Pure.

With a rollback journal SQLite locks three ranges of the database file. In WAL mode it keeps the
shared one for as long as the connection lasts, and a transaction locks bytes of the -shm file.
"""

from typing import NamedTuple

_PENDING = 0x40000000
_RESERVED = _PENDING + 1
_SHARED = _PENDING + 2
_DATABASE_LOCKS = frozenset({_PENDING, _RESERVED, _SHARED})
_WAL_WRITE = 120
_WAL_READ_MARKS = range(123, 128)
_WAL_LOCKS = frozenset(range(_WAL_WRITE, _WAL_READ_MARKS.stop))
_WRITE_LOCKS = frozenset({_RESERVED, _WAL_WRITE})

SHM_SUFFIX = "-shm"
WAL_SUFFIX = "-wal"
JOURNAL_SUFFIX = "-journal"


class LockCall(NamedTuple):
    is_unlock: bool
    is_shared: bool
    start: int
    length: int  # 0 reaches to the end of the file.
    is_on_shm: bool

    @property
    def is_first_lock(self) -> bool:
        """Whether SQLite begins with it to read a database that it has not locked."""
        return self.is_shared and self.start == _PENDING and not self.is_on_shm

    def list_locks(self) -> set[int]:
        return {
            lock
            for lock in (_WAL_LOCKS if self.is_on_shm else _DATABASE_LOCKS)
            if self.start <= lock and (not self.length or lock < self.start + self.length)
        }


class DatabaseLocks:
    def __init__(self) -> None:
        self.is_waiting = False  # Its latest attempt at a lock has failed.
        self.has_committed = False  # Since its latest begin.
        self._locks: set[int] = set()
        self._is_wal = False
        self._has_read_mark = False  # It has had one since it locked the database file.

    @property
    def is_writer(self) -> bool:
        return not self._locks.isdisjoint(_WRITE_LOCKS)

    @property
    def is_wal_writer(self) -> bool:
        return _WAL_WRITE in self._locks

    @property
    def is_in_transaction(self) -> bool:
        return bool(self._locks & _WAL_LOCKS if self._is_wal else self._locks)

    @property
    def blocks_writers(self) -> bool:
        return self.is_writer or (self.is_in_transaction and not self._is_wal)

    def begins_transaction(self, call: LockCall) -> bool:
        if call.is_unlock:
            return False
        if self.is_in_transaction:  # An unfinished SELECT keeps its read lock across commits.
            return self.has_committed and call.start in _WRITE_LOCKS and not self.is_writer
        if call.is_on_shm:
            return call.is_shared and call.start in _WAL_READ_MARKS and self._has_read_mark
        return call.is_first_lock

    def add_result(self, call: LockCall, is_granted: bool) -> None:
        if call.is_unlock:
            self._locks -= call.list_locks()
            if not self._locks:
                self._is_wal = False
                self._has_read_mark = False
            return
        self.is_waiting = not is_granted
        if is_granted:
            self._locks |= call.list_locks()
            self._is_wal |= call.is_on_shm
            self._has_read_mark |= call.is_shared and call.start in _WAL_READ_MARKS
