"""One worker's client of the runtime.

Every call is recorded in the history. A refusal is recorded as a failure and a store error as an
unknown outcome, and neither propagates to the worker.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ninelives.engines.bridge.envelopes import Invocation, Outcome
from ninelives.engines.mvcc import BackendError, Conflict
from ninelives.engines.runtime import Lease, Run, Runtime, WorkflowError
from ninelives.scenarios.runtime import shop
from ninelives.workers.context import Context

# Keeps a worker from filling the history with errors while the server restarts.
_ERROR_BACKOFF_SECONDS = 0.005


class RuntimeClient:
    """Each call returns None after a refusal, or after a store error, which sets `last_error`."""

    def __init__(self, ctx: Context, runtime: Runtime) -> None:
        self.last_error: Exception | None = None
        self._ctx = ctx
        self._runtime = runtime

    def admit(self, order_ids: Sequence[str]) -> object:
        return self._record_call(
            "admit",
            {"events": order_ids},
            lambda: self._runtime.admit_all(map(shop.create_order_event, order_ids)),
            lambda admissions: [[admission.cursor, admission.runs] for admission in admissions],
        )

    def claim(self) -> Lease | None:
        return self._record_call(
            "claim",
            None,
            lambda: self._runtime.claim(self._ctx.worker),
            lambda lease: lease and _encode_lease(lease),
        )

    def prepare(self, lease: Lease) -> Invocation | None:
        return self._record_call(
            "prepare",
            _encode_lease(lease),
            lambda: self._runtime.prepare(lease),
            lambda invocation: invocation and invocation.input["step"],
        )

    def dispatch(self, lease: Lease, invocation: Invocation) -> Outcome | None:
        ids = [invocation.request_id, invocation.invocation_id, invocation.attempt_id]
        return self._record_call(
            "dispatch",
            _encode_lease(lease) | {"step": invocation.input["step"], "ids": ids},
            lambda: self._runtime.dispatch(invocation),
            lambda outcome: outcome.status,
        )

    def commit(self, lease: Lease, outcome: Outcome) -> Run | None:
        return self._record_call(
            "commit",
            _encode_lease(lease),
            lambda: self._runtime.commit(lease, outcome),
            lambda run: run.status,
        )

    def is_superseded(self, lease: Lease) -> bool:
        """Return True if the run is known to have a newer token. This read is not recorded."""
        try:
            return self._runtime.run(lease.run_id).token != lease.token
        except BackendError, WorkflowError:
            return False

    def _record_call[T](
        self, name: str, args: Any, call: Callable[[], T], encode_result: Callable[[T], Any]
    ) -> T | None:
        self.last_error = None
        try:
            with self._ctx.operation(name, args) as operation:
                try:
                    result = call()
                except WorkflowError as refusal:
                    operation.fail(refusal.code)
                    return None
                operation.result = encode_result(result)
                return result
        except (BackendError, Conflict) as error:
            self.last_error = error
            time.sleep(_ERROR_BACKOFF_SECONDS)
            return None


def _encode_lease(lease: Lease) -> dict[str, Any]:
    return {"run": lease.run_id, "token": lease.token}
