"""The user's files, bundled for a host that shares no file system with the caller.

That host extracts them below its remote root. A bundle never contains an installed library.
"""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ninelives.harness.executors.remote_root import set_remote_root, to_host_path
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.scenario import Scenario, Worker
from ninelives.harness.user_code.source_files import (
    Paths,
    find_command_files,
    find_imported_files,
    find_required_files,
    get_user_import_path,
    get_user_modules,
)
from ninelives.workers import imports

# A bundle is one Dask message, which the scheduler and each worker hold in memory.
MAX_BUNDLE_BYTES = 64 << 20


@dataclass(frozen=True, repr=False)
class SourceBundle:
    """Every path is an absolute path on the caller's host."""

    working_directory: str
    files: dict[str, tuple[int, bytes]]  # The mode and the content, by path.
    import_path: list[str]
    module_origins: dict[str, str]

    def extract_into(self, remote_root: Path) -> None:
        """Write the files, and give this process the caller's working directory and imports."""
        set_remote_root(str(remote_root))
        for caller_path, (mode, content) in self.files.items():
            path = to_host_path(caller_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(mode)
        for directory in (self.working_directory, *self.import_path):
            to_host_path(directory).mkdir(parents=True, exist_ok=True)
        os.chdir(to_host_path(self.working_directory))
        imports.adopt_imports(
            [*(str(to_host_path(directory)) for directory in self.import_path), *sys.path],
            {name: str(to_host_path(origin)) for name, origin in self.module_origins.items()},
        )


def create_bundle(paths: Paths) -> SourceBundle:
    """Bundle `paths`, the user's loaded modules, and those of their imports that fit."""
    required_files = find_required_files(paths)
    files = {}
    total_bytes = 0
    try:
        for path in [*required_files, *find_imported_files(required_files)]:
            status = path.stat()
            if total_bytes + status.st_size <= MAX_BUNDLE_BYTES:
                total_bytes += status.st_size
                files[str(path)] = (status.st_mode & 0o777, path.read_bytes())
            elif path in required_files:
                limit = f"{MAX_BUNDLE_BYTES >> 20} MB"
                raise BadInput(f"cannot send {path}: the files to send would exceed {limit}")
    except OSError as error:
        raise BadInput(f"cannot send {error.filename}: {error.strerror}") from error
    import_path = [str(directory) for directory in get_user_import_path()]
    return SourceBundle(str(Path.cwd()), files, import_path, get_user_modules())


def relativize_commands(scenario: Scenario) -> Scenario:
    """Return `scenario` with commands that also find the user's files below a remote root."""
    relative_paths = {
        path: os.path.join(os.curdir, os.path.relpath(path))  # noqa: PTH118
        for path in find_command_files(scenario)
        if Path(path).is_absolute()
    }

    def relativize_worker(worker: Worker) -> Worker:
        if callable(worker.task):
            return worker
        command = [relative_paths.get(os.fspath(argument), argument) for argument in worker.task]
        return replace(worker, task=command)

    setup_worker = scenario.setup_worker
    return replace(
        scenario,
        setup=relativize_worker(setup_worker) if setup_worker else scenario.setup,
        setup_once=scenario.setup_once and relativize_worker(Worker(scenario.setup_once)).task,
        teardown=scenario.teardown and relativize_worker(Worker(scenario.teardown)).task,
        workers=[relativize_worker(worker) for worker in scenario.main_workers],
        recover=[relativize_worker(worker) for worker in scenario.recovery_workers],
    )
