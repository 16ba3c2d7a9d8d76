"""One call of each operation that writes several records, and the state that each needs."""

from ninelives.engines.mvcc import Core, VersionGuard, Write
from ninelives.scenarios.mvcc.conformance.calls import CoreCall


def _create_writes(name: str, value: bytes | None = b"new") -> list[Write]:
    return [Write(key, value) for key in get_batch_keys(name)]


def get_batch_keys(name: str) -> list[bytes]:
    return [f"{name}/{index}".encode() for index in range(3)]


def prepare_batches(core: Core) -> None:
    """Write the records with which every call in `BATCH_CALLS` succeeds."""
    core.apply_direct_batch(
        1, _create_writes("collapse", b"old") + _create_writes("direct", b"old")
    )
    core.apply_direct_batch(2, _create_writes("collapse", None))
    core.prewrite_batch(1, 10, _create_writes("commit"))
    core.prewrite_batch(2, 10, _create_writes("abort"))


# Each call uses only the keys prefixed with its name, so the calls are independent.
BATCH_CALLS = {
    "direct": CoreCall("apply_direct_batch", commit_ts=20, writes=_create_writes("direct")),
    "guarded": CoreCall(
        "apply_guarded_batch",
        commit_ts=20,
        guards=[VersionGuard(b"guard", 10, None)],
        writes=_create_writes("guarded"),
    ),
    "prewrite": CoreCall(
        "prewrite_batch", txn_id=3, start_ts=10, writes=_create_writes("prewrite")
    ),
    "commit": CoreCall(
        "commit_batch", txn_id=1, start_ts=10, commit_ts=20, keys=get_batch_keys("commit")
    ),
    "abort": CoreCall("abort_batch", txn_id=2, start_ts=10, keys=get_batch_keys("abort")),
    "collapse": CoreCall(
        "gc_incremental",
        safe_point_ts=5,
        cursor=b"collapse",
        max_keys=3,
        max_versions=99,
        collapse_final_tombstones=True,
    ),
}
