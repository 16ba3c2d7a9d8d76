"""The result of `setup_once`, from which every trial starts.

It outlives an environment, so that reopening one under a virtual clock repeats no migration.
"""

import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from ninelives.harness.model.scenario import Scenario
from ninelives.harness.services import ServiceGroup, list_external_services
from ninelives.harness.services.base import SnapshotUnsupportedError
from ninelives.workers.fork_server.client import CleanupProcess


class InitialState(ExitStack):
    def __init__(self, scenario: Scenario) -> None:
        super().__init__()
        self.is_saved = False
        # Why `setup_once` runs before every trial, if it has to.
        self.repeat_reason = "a server is external" if list_external_services(scenario) else ""
        specs = scenario.service_specs
        self._store_names = [name for name in specs if isinstance(specs[name], str)]
        self._snapshots: dict[str, object] = {}
        self._namespace = ""

    @cached_property
    def cleanup_process(self) -> CleanupProcess:
        """Owns the saved files, and runs commands outside the virtual clock."""
        return self.enter_context(CleanupProcess())

    def save_state(self, services: ServiceGroup, shared_directory: Path) -> None:
        """Call this after `setup_once`. It leaves the stores as each later trial finds them."""
        if self.repeat_reason:
            return
        try:
            for name in self._store_names:
                directory = self.cleanup_process.directory / f"service-{name}"
                directory.mkdir()
                self._snapshots[name] = services[name].create_snapshot(directory)
        except SnapshotUnsupportedError as error:
            self.repeat_reason = str(error)
            return
        shutil.copytree(shared_directory, self._files_directory, symlinks=True)
        self._namespace = services.namespace
        self.is_saved = True
        self.attach_services(services)
        for name in self._store_names:
            services[name].reset()

    def attach_services(self, services: ServiceGroup) -> None:
        """Make each later reset of `services` restore the saved state, if there is one."""
        if self.is_saved:
            for name, service in services.items():
                service.namespace = self._namespace
                if name in self._snapshots:
                    service.use_snapshot(self._snapshots[name])

    def restore_files(self, shared_directory: Path) -> None:
        """The copies have the present time, so that their age is the same in each trial."""
        if any(self._files_directory.iterdir()):
            shutil.copytree(
                self._files_directory,
                shared_directory,
                symlinks=True,
                copy_function=shutil.copy,
                dirs_exist_ok=True,
            )

    @property
    def _files_directory(self) -> Path:
        return self.cleanup_process.directory / "files"
