"""A campaign's output directory: its summaries, its cells' runs and its checkpoints for resuming.

A checkpoint is valid only while its cell's parameters and every input in its manifest are
unchanged. Many cells have equal manifests, so each manifest is stored once, under its digest.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import replace

from ninelives.crash.atomic_files import remove_atomically, remove_temp_files, write_atomically
from ninelives.harness.campaign.inputs import Manifest
from ninelives.harness.campaign.junit import JUNIT_FILE, write_junit
from ninelives.harness.campaign.page import render_campaign_page
from ninelives.harness.campaign.result import (
    CAMPAIGN_RESULT_FILE,
    CampaignResult,
    Cell,
    CellMode,
    read_campaign_result,
)
from ninelives.harness.interrupts import defer_interrupts
from ninelives.harness.model.errors import BadInput, NinelivesError
from ninelives.harness.output.directory import (
    add_write_error,
    create_directory_error,
    encode_result,
)
from ninelives.harness.storage.directory_lock import lock_directory
from ninelives.harness.storage.run_files import REPORT_FILE, RESULT_FILE

RUNS_DIRECTORY_NAME = "runs"
CHECKPOINTS_DIRECTORY_NAME = "ninelives-progress"
CHECKPOINT_VERSION = 2

_MANIFEST_PREFIX = "manifest-"
_SUMMARY_FILES = (CAMPAIGN_RESULT_FILE, JUNIT_FILE, REPORT_FILE)
# The cells of a killed campaign hold their locks until they have saved what they recorded.
_CELL_LOCK_TIMEOUT_SECONDS = 10


class _CellCheckpoint(msgspec.Struct, frozen=True):
    version: int
    cell: Cell
    manifest_name: str


class CampaignDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs_directory = path / RUNS_DIRECTORY_NAME
        self._checkpoints_directory = path / CHECKPOINTS_DIRECTORY_NAME
        self._manifests: dict[str, Manifest] = {}

    def get_cell_directory(self, cell: Cell) -> Path:
        return self._runs_directory / cell.name

    def load_checkpoints(self, cells: Iterable[Cell]) -> list[tuple[Cell, Manifest]]:
        """Return the finished form and the manifest of each of `cells` that has a checkpoint."""
        return [checkpoint for cell in cells if (checkpoint := self._load_checkpoint(cell))]

    def remove_other_checkpoints(self, checkpoints: list[tuple[Cell, Manifest]]) -> None:
        """Keep only `checkpoints`, and wait until no earlier cell holds its directory."""
        manifest_ids = {id(manifest) for _, manifest in checkpoints}
        self._manifests = {
            name: manifest
            for name, manifest in self._manifests.items()
            if id(manifest) in manifest_ids
        }
        retained_names = {cell.name for cell, _ in checkpoints} | self._manifests.keys()
        self._checkpoints_directory.mkdir(exist_ok=True)
        self._runs_directory.mkdir(exist_ok=True)
        for file in self._checkpoints_directory.iterdir():
            if file.name not in retained_names:
                file.unlink()
        for directory in self._list_cell_directories():
            # A cell that recorded nothing removes its directory.
            with suppress(FileNotFoundError), lock_directory(directory, _CELL_LOCK_TIMEOUT_SECONDS):
                pass

    def save_checkpoint(self, cell: Cell, manifest: Manifest) -> None:
        content = msgspec.msgpack.encode(manifest)
        manifest_name = _MANIFEST_PREFIX + hashlib.sha256(content).hexdigest()
        if not (self._checkpoints_directory / manifest_name).exists():
            write_atomically(self._checkpoints_directory / manifest_name, content)
        checkpoint = _CellCheckpoint(CHECKPOINT_VERSION, cell, manifest_name)
        write_atomically(self._checkpoints_directory / cell.name, msgspec.json.encode(checkpoint))

    def write_summaries(self, result: CampaignResult) -> None:
        write_atomically(self.path / CAMPAIGN_RESULT_FILE, encode_result(result))
        write_junit(result, self.path)
        write_atomically(self.path / REPORT_FILE, render_campaign_page(result))

    def save_result(self, result: CampaignResult) -> CampaignResult:
        """Write the final summaries. A previous campaign's files stay until every cell has run."""
        has_runs = any(cell.folder for cell in result.cells)
        if not has_runs and self._has_current_summaries():
            note = f"no cell ran to its end, so {self.path} keeps the previous campaign's summaries"
            return replace(result, notes=[*result.notes, note])
        try:
            self.write_summaries(result)
            if all(cell.folder for cell in result.cells):
                names = {cell.name for cell in result.cells}
                for directory in self._list_cell_directories():
                    if directory.name not in names:
                        remove_atomically(directory)
                remove_atomically(self._checkpoints_directory)
        except OSError as error:
            result = add_write_error(result, self.path, error)
            with suppress(OSError):
                self.write_summaries(result)
        return result

    def _has_current_summaries(self) -> bool:
        """Return whether there are summaries, and no cell has replaced its run since."""
        with suppress(FileNotFoundError):
            written_at_ns = (self.path / CAMPAIGN_RESULT_FILE).stat().st_mtime_ns
            results = (directory / RESULT_FILE for directory in self._list_cell_directories())
            return all(path.stat().st_mtime_ns <= written_at_ns for path in results)
        return False

    def _list_cell_directories(self) -> list[Path]:
        return [
            path for mode in get_args(CellMode) for path in self._runs_directory.glob(f"{mode}-*/")
        ]

    def _load_checkpoint(self, cell: Cell) -> tuple[Cell, Manifest] | None:
        with suppress(OSError, ValueError):
            content = (self._checkpoints_directory / cell.name).read_bytes()
            checkpoint = msgspec.json.decode(content, type=_CellCheckpoint)
            planned = replace(checkpoint.cell, result=None, folder=None, host="")
            is_current = checkpoint.version == CHECKPOINT_VERSION and planned == cell
            if is_current and (self.get_cell_directory(cell) / RESULT_FILE).exists():
                return checkpoint.cell, self._load_manifest(checkpoint.manifest_name)
        return None

    def _load_manifest(self, name: str) -> Manifest:
        if name not in self._manifests:
            content = (self._checkpoints_directory / name).read_bytes()
            self._manifests[name] = msgspec.msgpack.decode(content, type=Manifest)
        return self._manifests[name]


@contextmanager
def open_campaign_directory(path: Path) -> Iterator[CampaignDirectory]:
    with defer_interrupts(), ExitStack() as cleanup:
        try:
            path.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(lock_directory(path))
            _check_no_foreign_files(path)
            remove_temp_files(path)
            remove_temp_files(path / RUNS_DIRECTORY_NAME)
        except OSError as error:
            raise create_directory_error(path, error) from error
        try:
            yield CampaignDirectory(path)
        except OSError as error:
            raise NinelivesError(
                f"cannot write {error.filename or path}: {error.strerror}"
            ) from error


def _check_no_foreign_files(path: Path) -> None:
    if (path / CHECKPOINTS_DIRECTORY_NAME).is_dir():
        return
    try:
        read_campaign_result(path)
    except BadInput:
        for name in (RUNS_DIRECTORY_NAME, *_SUMMARY_FILES):
            if (path / name).exists():
                raise BadInput(
                    f"{path / name} was not created by ninelives; pass another --out"
                ) from None
