"""The argument of each MVCC case: a core on an empty backend, and assertions.

Every backend call has a timeout and is logged, and the last calls are a violation's witness.

Without a store the factory is called as `factory()`. With one it is called as `factory(url)`, or
`factory(url, namespace=...)` if it has that parameter, and may be called again for the same data.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from ninelives.engines.mvcc import Backend, Core, MvccError
from ninelives.engines.mvcc.storage import Storage
from ninelives.harness.conformance.case import ContractViolation, classify_exception
from ninelives.harness.conformance.target import Target
from ninelives.harness.model.errors import BadInput, NinelivesError
from ninelives.harness.model.formatting import truncate_text
from ninelives.harness.model.result import Inconclusive, NotRun
from ninelives.harness.user_code.errors import format_exception
from ninelives.scenarios.mvcc.conformance.calls import to_json_data

_BACKEND_METHODS = ("load", "timestamps", "keys", "apply", "close")
# Covers the failing operation's reads and its write, and keeps the report short.
_MAX_WITNESS_CALLS = 4
# Some cases use keys and values of many kilobytes.
_MAX_VALUE_CHARACTERS = 400


class BackendCall(NamedTuple):
    method: str
    arguments: tuple[object, ...]
    result: object

    def __str__(self) -> str:
        arguments = ", ".join(map(_format_value, self.arguments))
        return f"{self.method}({arguments}) -> {_format_value(self.result)}"


class MvccFixture:
    def __init__(self, target: Target, cleanup: ExitStack) -> None:
        self.calls: list[BackendCall] = []
        self.observed: list[object] = []
        self._target = target
        self._cleanup = cleanup
        self._lost_connection: Inconclusive | None = None
        self._create_backend: Callable[[], Any] = target.factory
        self._before_call: Callable[[str], None] | None = None
        self.core = self.reset_store()

    @property
    def storage(self) -> Storage:
        return self.core.storage

    def reset_store(self) -> Core:
        """Close the current backend, and return a core on an empty store."""
        self._cleanup.close()
        if self._target.store is not None:
            store = self._cleanup.enter_context(self._target.acquire_empty_store())
            options = (
                {"namespace": store.namespace}
                if self._target.accepts_parameter("namespace")
                else {}
            )
            self._create_backend = partial(self._target.factory, store.url, **options)
        self.core = self._cleanup.enter_context(self._open_core())
        self.calls.clear()
        return self.core

    @contextmanager
    def open_second_backend(self) -> Iterator[Core]:
        """Open another backend on the same data."""
        if self._target.store is None:
            raise NotRun("a backend without a store cannot be opened twice")
        with self._open_core() as core:
            yield core

    @contextmanager
    def inject_failures(self, successful_call_count: int) -> Iterator[list[str]]:
        """Make each backend call after the next `successful_call_count` raise OSError.

        Yields a list that receives the method name of each such call.
        """
        failed_methods: list[str] = []
        limit = len(self.calls) + successful_call_count

        def fail(method: str) -> None:
            if len(self.calls) >= limit:
                failed_methods.append(method)
                raise OSError("an injected failure")

        self._before_call = fail
        try:
            yield failed_methods
        finally:
            self._before_call = None

    def run_check(self, check: Callable[[MvccFixture], None]) -> object:
        """Run `check`, and return the values that it observed."""
        try:
            self._run_and_classify(check)
        finally:
            # The core reports it as `Backend`, which the case may have accepted as correct.
            if self._lost_connection:
                raise self._lost_connection
        return self.observed

    def require_equal(self, description: str, actual: object, expected: object) -> None:
        if actual != expected:
            mismatch = f"expected {_format_value(expected)}, but got {_format_value(actual)}"
            raise self._create_violation(f"{description}: {mismatch}")

    def expect_equal(self, description: str, actual: object, expected: object) -> None:
        """Like `require_equal`, and also record `actual` for the transcript."""
        self.require_equal(description, actual, expected)
        self.observed.append(to_json_data(actual))

    def expect_result(
        self, expected: object, function: Callable[..., object], *arguments: object
    ) -> None:
        self.expect_equal(
            f"{function.__name__}{_format_value(arguments)}", function(*arguments), expected
        )

    def expect_error(
        self, expected: type[MvccError], function: Callable[..., object], *arguments: object
    ) -> None:
        actual = "no error"
        try:
            function(*arguments)
        except MvccError as error:
            actual = type(error).__name__
        self.expect_equal(
            f"{function.__name__}{_format_value(arguments)}", actual, expected.__name__
        )

    def _run_and_classify(self, check: Callable[[MvccFixture], None]) -> None:
        try:
            check(self)
        except ContractViolation, NotRun, Inconclusive, NinelivesError:
            raise
        except MvccError as error:
            cause = (
                format_exception(error.__cause__) if error.__cause__ else f"{error.name} ({error})"
            )
            raise self._create_violation(f"a call that should succeed raised {cause}") from error
        except Exception as error:
            raise self._create_violation(
                f"the backend returned an unusable value: {format_exception(error)}"
            ) from error

    def _create_violation(self, message: str) -> ContractViolation:
        return ContractViolation(message, [str(call) for call in self.calls[-_MAX_WITNESS_CALLS:]])

    @contextmanager
    def _open_core(self) -> Iterator[Core]:
        with self._target.guard_factory_call():
            backend = self._create_backend()
        for method in _BACKEND_METHODS:
            function = getattr(backend, method, None)
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise BadInput(
                    f"the factory {self._target.name} returned a {type(backend).__name__}, "
                    f"which is not an MVCC backend: it has no blocking {method}()"
                )
        try:
            yield Core(cast(Backend, _BackendProxy(partial(self._call_backend, backend))))
        finally:
            with self._target.guard_factory_call():
                backend.close()

    def _call_backend(self, backend: Backend, method: str, *arguments: object) -> object:
        if self._before_call:
            self._before_call(method)
        result = None
        try:
            with self._target.watchdog.guard_backend_call(f"{method}()"):
                result = getattr(backend, method)(*arguments)
            return result
        except Exception as error:
            result = error
            if isinstance(classified := classify_exception(f"{method}()", error), Inconclusive):
                self._lost_connection = classified
            raise
        finally:
            self.calls.append(BackendCall(method, arguments, result))


class _BackendProxy:
    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., object]:
        return partial(self._call, method)


@contextmanager
def open_fixture(target: Target) -> Iterator[MvccFixture]:
    if target.store is None and target.accepts_parameter("url"):
        raise BadInput(f"the factory {target.name} takes a URL, so it needs a store: pass --store")
    with ExitStack() as cleanup:
        yield MvccFixture(target, cleanup)


def _format_value(value: object) -> str:
    return truncate_text(repr(value), _MAX_VALUE_CHARACTERS)
