"""The `ninelives` fixture: the public functions, which fail the test on an unexpected verdict.

A run's output directory is kept only if the test fails, or if the test passed `out`.
"""

import os
import secrets
import shlex
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from types import FrameType
from typing import Any

import pytest
from msgspec.structs import replace

import ninelives
from ninelives.api.run import generate_seed
from ninelives.crash.redaction import redact_urls
from ninelives.harness.model.errors import NinelivesError
from ninelives.harness.model.formatting import create_slug
from ninelives.harness.model.result import Result, Verdict
from ninelives.harness.model.scenario import Scenario
from ninelives.harness.output.text import format_result

# Leaves room in a file name for the random suffix, and keeps the failure message readable.
_MAX_TEST_NAME_LENGTH = 80


class NinelivesFixture:
    """Each method takes the arguments of the function of its name. They override pytest's options.

    With `expect`, the kind of a violation, the test passes only if the run finds that violation.
    """

    def __init__(self, config: pytest.Config, node_id: str) -> None:
        self._config = config
        self._node_id = node_id

    def run(
        self, scenario: Scenario | str = "lease", *, expect: str | None = None, **arguments: Any
    ) -> Result:
        """Start a stress run."""
        options = _get_set_options(self._config, "store", "duration")
        options["seed"] = select_seed(self._config)
        return self._call_and_check(ninelives.run, scenario, expect, options, arguments)

    def explore(
        self, scenario: Scenario | str, *, expect: str | None = None, **arguments: Any
    ) -> Result:
        """Try a fault at every round trip, and every interleaving."""
        options = _get_set_options(self._config, "store", "seed")
        return self._call_and_check(ninelives.explore, scenario, expect, options, arguments)

    def replay(
        self, schedule: str | PathLike[str], *, expect: str | None = None, **arguments: Any
    ) -> Result:
        """Replay a schedule that an exploration saved."""
        return self._call_and_check(ninelives.replay, schedule, expect, {}, arguments)

    def _call_and_check(
        self,
        function: Callable[..., Result],
        target: object,
        expect: str | None,
        options: dict[str, Any],
        arguments: dict[str, Any],
    ) -> Result:
        output_directory = generate_output_path(self._config, self._node_id)
        with _propagate_interrupt(), fail_without_traceback():
            result = function(target, **{"out": output_directory} | options | arguments)
        if expect is None:
            is_expected = result.verdict is Verdict.PASS
        else:
            is_expected = any(violation.kind == expect for violation in result.violations)
        if is_expected:
            return result if "out" in arguments else remove_output_directory(result)
        lines = [f"expected the violation {expect}, but the run gave:"] if expect else []
        lines += [
            format_result(result),
            f"repeat the test: {self._format_command(options, arguments)}",
        ]
        pytest.fail("\n".join(lines), pytrace=False)

    def _format_command(self, options: dict[str, Any], arguments: dict[str, Any]) -> str:
        flags = [f"--ninelives-{name}={options[name]}" for name in options if name not in arguments]
        file, separator, name = self._node_id.partition("::")
        node_id = os.path.relpath(self._config.rootpath / file) + separator + name
        return shlex.join(["pytest", node_id, *map(redact_urls, flags)])


def _get_set_options(config: pytest.Config, *names: str) -> dict[str, Any]:
    values = {name: config.getoption(f"ninelives_{name}") for name in names}
    return {name: value for name, value in values.items() if value is not None}


def select_seed(config: pytest.Config) -> int:
    seed: int | None = config.option.ninelives_seed
    return generate_seed() if seed is None else seed


def generate_output_path(config: pytest.Config, node_id: str) -> Path:
    name = create_slug(node_id.split("::", 1)[-1], max_length=_MAX_TEST_NAME_LENGTH)
    parent: Path = config.invocation_params.dir / config.option.ninelives_out
    return parent / f"{name}-{secrets.token_hex(4)}"


def remove_output_directory(result: Result) -> Result:
    if result.out:
        shutil.rmtree(result.out)
    return replace(result, out=None)


@contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """A run turns Ctrl-C into a result, but pytest must still stop."""
    handler = signal.getsignal(signal.SIGINT)
    is_interrupted = False
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        handler(signal_number, frame)

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_interrupted:
            raise KeyboardInterrupt


@contextmanager
def fail_without_traceback() -> Iterator[None]:
    """Convert a NinelivesError, such as bad input or a missing server, to a test failure."""
    try:
        yield
    except NinelivesError as error:
        raise pytest.fail.Exception(f"ninelives: {error}", pytrace=False) from None
