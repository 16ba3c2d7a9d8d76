"""The client side of the adapter protocol: `describe` and `run`.

A transcript is returned only if it is valid, and names the requested scenario and the described
implementation.
"""

import os
import shutil
from pathlib import Path
from typing import Any

import msgspec

from ninelives.harness.model.transcript import iter_differences
from ninelives.harness.testbed import json_codec
from ninelives.harness.testbed.errors import AdapterError, FailureCode, RunnerError
from ninelives.harness.testbed.models import (
    AdapterDescription,
    TranscriptDocument,
    convert_document,
)
from ninelives.harness.testbed.process import AdapterLauncher, ProcessResult

# Shows stray output before or after the document, and keeps the message to a few lines.
_MAX_EXCERPT_BYTES = 200


def resolve_adapter_command(adapter: str) -> list[str]:
    """Return the argv for the value of `--adapter`.

    `command:NAME` searches PATH, JavaScript runs under Node, and any other file must be executable.
    """
    if adapter.startswith("command:"):
        return [_find_executable(adapter.removeprefix("command:"))]
    path = Path(adapter).absolute()
    if not path.is_file():
        raise RunnerError(f"no adapter at {adapter}; for a program on PATH, write command:NAME")
    if path.suffix in (".js", ".mjs", ".cjs"):
        return [_find_executable("node"), str(path)]
    if not os.access(path, os.X_OK):
        raise RunnerError(f"{adapter} is not executable")
    return [str(path)]


class AdapterClient:
    def __init__(self, launcher: AdapterLauncher) -> None:
        self._launcher = launcher
        try:
            result = launcher.run_command("describe")
            self.description, _ = _decode_output(result, AdapterDescription, "description")
        except AdapterError as error:
            raise RunnerError(f"describe: {error}") from None

    def run_scenario(self, scenario_id: str, request: bytes) -> dict[str, Any]:
        """Send `request` and return the transcript unmodified, or raise `AdapterError`."""
        result = self._launcher.run_command("run", request)
        transcript, document = _decode_output(result, TranscriptDocument, "transcript")
        if transcript.scenario_id != scenario_id:
            message = f"returned scenario_id {transcript.scenario_id}, expected {scenario_id}"
            raise AdapterError(FailureCode.WRONG_SCENARIO, message, result.stderr)
        mismatches = iter_differences(
            self.description.implementation, transcript.implementation, "implementation"
        )
        if paths := [mismatch.path for mismatch in mismatches]:
            message = f"differs from its description in {', '.join(paths)}"
            raise AdapterError(FailureCode.IMPLEMENTATION_MISMATCH, message, result.stderr)
        return document


def _decode_output[M](
    result: ProcessResult, model: type[M], document_name: str
) -> tuple[M, dict[str, Any]]:
    """Return `result.stdout` both as a `model` and as plain JSON data."""
    try:
        document = json_codec.parse_document(result.stdout.decode())
    except ValueError as error:
        message = f"printed {_format_excerpt(result.stdout)}: {error}"
        raise AdapterError(FailureCode.INVALID_JSON, message, result.stderr) from None
    try:
        return convert_document(document, model), document
    except msgspec.ValidationError as error:
        message = f"returned an invalid {document_name}: {error}"
        raise AdapterError(FailureCode.INVALID_DOCUMENT, message, result.stderr) from None


def _find_executable(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise RunnerError(f"no program {name!r} on PATH")
    return path


def _format_excerpt(stdout: bytes) -> str:
    if len(stdout) > _MAX_EXCERPT_BYTES:
        stdout = stdout[: _MAX_EXCERPT_BYTES // 2] + b" ... " + stdout[-_MAX_EXCERPT_BYTES // 2 :]
    return repr(stdout.decode(errors="replace")) if stdout else "nothing"
