"""A conformance suite, which runs its cases directly or as one pytest item each.

Every message that leaves `run_case` has the store's secrets redacted.
"""

import os
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pytest

from ninelives.harness.conformance.case import (
    Case,
    CaseResult,
    CaseStatus,
    ContractViolation,
    classify_exception,
)
from ninelives.harness.conformance.report import format_case_failure
from ninelives.harness.conformance.target import Target
from ninelives.harness.conformance.vectors import Vector, read_vectors
from ninelives.harness.conformance.watchdog import DEFAULT_TIMEOUT_SECONDS
from ninelives.harness.model.errors import BadInput, NinelivesError
from ninelives.harness.model.result import Inconclusive, NotRun

_MEMORY_STORE = "memory"


@dataclass(frozen=True, kw_only=True)
class Suite[S]:
    name: str
    cases: Sequence[Case[S]]
    open_fixture: Callable[..., AbstractContextManager[S]]
    """`open_fixture(target, **options)` yields a case's argument. It runs on the case's thread."""
    get_builtin_factory: Callable[[str | None], Any]
    """Returns the built-in factory for a store's name or URL, where None means memory."""
    vector_type: type[Vector]
    replay_vector: Callable[[S, Any], object]
    """Checks one vector, given the fixture."""

    def create_target(
        self,
        factory: Any = None,
        store: str | None = None,
        name: str = "",
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> Target:
        store = None if store == _MEMORY_STORE else store
        return Target(
            self.get_builtin_factory(store) if factory is None else factory, store, name, timeout
        )

    def load_vector_cases(self, path: str | os.PathLike[str]) -> list[Case[S]]:
        def create_case(vector: Vector) -> Case[S]:
            rule = "each step returns the result that the vector file records"
            return Case(
                f"vector-{vector.name}", rule, lambda fixture: self.replay_vector(fixture, vector)
            )

        return [create_case(vector) for vector in read_vectors(Path(path), self.vector_type)]

    def run_case(self, case: Case[S], target: Target, **options: Any) -> CaseResult[S]:
        """Run one case. Raises `BadInput` if the factory raises or times out."""

        def run_check() -> object:
            try:
                with self.open_fixture(target, **options) as fixture:
                    return case.check(fixture)
            except (SystemExit, CancelledError) as error:
                # If propagated, these would exit this process, possibly with status 0.
                raise classify_exception("the backend", error) from error

        try:
            return CaseResult(case, CaseStatus.PASS, target.watchdog.run(run_check))
        except ContractViolation as violation:
            witness = tuple(map(target.redact_secrets, violation.witness))
            return CaseResult(
                case, CaseStatus.FAIL, reason=target.redact_secrets(str(violation)), witness=witness
            )
        except Inconclusive as error:
            return CaseResult(
                case, CaseStatus.INCONCLUSIVE, reason=target.redact_secrets(str(error))
            )
        except NotRun as error:
            return CaseResult(case, CaseStatus.NOT_RUN, reason=target.redact_secrets(str(error)))
        except BadInput as error:
            raise BadInput(target.redact_secrets(str(error))) from None

    def check(
        self,
        case: Case[S],
        factory: Any = None,
        *,
        store: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        **options: Any,
    ) -> None:
        """Run one case inside a pytest test, and fail or skip that test unless the case passes."""
        with closing(self.create_target(factory, store, timeout=timeout)) as target:
            self._run_in_pytest(case, target, options)

    def tests(
        self,
        factory: Any = None,
        *,
        store: str | None = None,
        vectors: str | os.PathLike[str] | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        **options: Any,
    ) -> Callable[..., None]:
        """Return a test function with one item per case. Its name must start with `test`."""
        target = self.create_target(factory, store, timeout=timeout)
        cases = [*self.cases, *(self.load_vector_cases(vectors) if vectors else ())]

        @pytest.mark.parametrize("case", cases, ids=str)
        def test(case: Case[S], request: pytest.FixtureRequest) -> None:
            # A module's items share their servers.
            request.node.parent.addfinalizer(target.close)
            self._run_in_pytest(case, target, options)

        return test

    def _run_in_pytest(self, case: Case[S], target: Target, options: dict[str, Any]) -> None:
        try:
            result = self.run_case(case, target, **options)
        except NinelivesError as error:
            raise pytest.fail.Exception(f"ninelives: {error}", pytrace=False) from None
        if result.status is CaseStatus.NOT_RUN:
            pytest.skip(f"not run: {result.reason}")
        if result.status is not CaseStatus.PASS:
            pytest.fail(format_case_failure(result), pytrace=False)
