"""Transfers a run's directory from a Dask worker to the caller, as a ZIP archive.

Extraction writes each file atomically, and never outside the destination directory.
"""

import io
import shutil
import zipfile
from pathlib import Path

from ninelives.crash.atomic_files import open_atomically
from ninelives.harness.model.errors import BadInput
from ninelives.harness.storage.history_files import HISTORY_FILE
from ninelives.harness.storage.run_files import RESULT_FILE

# The fastest level: a history is repetitive JSON, and the caller waits for its compression.
_COMPRESSION_LEVEL = 1
# The history is written first and the result last, in the order in which a run saves them.
_EXTRACTION_ORDER = {HISTORY_FILE: -1, RESULT_FILE: 1}


def archive_directory(directory: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(
        buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=_COMPRESSION_LEVEL
    ) as archive:
        for path in filter(Path.is_file, directory.rglob("*")):
            archive.write(path, path.relative_to(directory))
    return buffer.getvalue()


def extract_archive(content: bytes, directory: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in sorted(archive.namelist(), key=lambda name: _EXTRACTION_ORDER.get(name, 0)):
            path = directory / name
            if not path.resolve().is_relative_to(directory.resolve()):
                raise BadInput(f"a Dask worker returned {name}, which is outside {directory}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(name) as source, open_atomically(path) as destination:
                shutil.copyfileobj(source, destination)
