"""Decides how each start of a command happens: cold, cold under the recorder, or from a template.

A Python command is recorded in the first trial that starts it. It is warm in later trials, unless
anything about it is doubtful or `reject_commands` is called.
"""

import os
import tempfile
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.warm_start import recording
from ninelives.workers.warm_start.command import (
    PythonCommand,
    is_supported_interpreter,
    parse_command,
)
from ninelives.workers.warm_start.template import Template, encode_message

# Children of one template share its hash seed, and so the order of their sets. With two templates,
# a worker differs in that from the next worker and from its own next incarnation. Each further one
# would cost the imports again.
TEMPLATES_PER_COMMAND = 2
# The interpreter, the dynamic loader or the C library reads these before any import.
_STARTUP_PREFIXES = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "PATH", "HOME", "MALLOC_", "GLIBC_")

type CommandKey = tuple[object, ...]


class CommandStart(NamedTuple):
    task: tuple[str | os.PathLike[str], ...]  # With its placeholders.
    declared_variables: Mapping[str, str]  # With their placeholders.
    worker_name: str
    incarnation: int
    argv: Sequence[str]
    variables: Mapping[str, str]

    @property
    def key(self) -> CommandKey:
        return self.task, frozenset(self.declared_variables.items())

    def get_stable_variables(self) -> dict[str, str]:
        """Return the variables that a template starts with. Its children set the others."""
        return {
            name: value
            for name, value in self.variables.items()
            if self.declared_variables.get(name) == value or name.startswith(_STARTUP_PREFIXES)
        }


class WarmStart(NamedTuple):
    template: Template
    message: bytes  # Makes a child of the template run the command.


class CommandRecording(NamedTuple):
    command: PythonCommand
    stable_variables: dict[str, str]
    volatile_variables: set[str]
    content: bytes
    directory: str  # Of the pool that recorded it. Variables may refer to it, as `{cache}` does.


@dataclass
class _TemplateGroup:
    """The templates of all commands that have the same interpreter and imports."""

    modules: list[recording.ModuleRecord]
    spare_count: int
    templates: dict[int, Template] = field(default_factory=dict)
    worker_indexes: dict[str, int] = field(default_factory=dict)


@dataclass
class _RecordedCommand:
    command: PythonCommand
    stable_variables: dict[str, str]
    recording_path: Path
    volatile_variables: set[str] = field(default_factory=set)
    is_recording: bool = True
    group: _TemplateGroup | None = None  # None after the recording, if the command stays cold.


class TemplatePool:
    def __init__(self, fork_server: ForkServer) -> None:
        self.is_enabled = False
        self.warm_start_count = 0
        self.recorded_start_count = 0
        self._fork_server = fork_server
        self._commands: dict[CommandKey, _RecordedCommand] = {}
        self._groups: dict[Hashable, _TemplateGroup] = {}

    def prepare_start(self, start: CommandStart) -> WarmStart | list[str]:
        """Return a warm start, or else the arguments to execute."""
        search_path = start.variables.get("PATH")
        command = self.is_enabled and parse_command(start.argv, search_path)
        if not command:
            return list(start.argv)
        stable_variables = start.get_stable_variables()
        volatile_variables = start.variables.keys() - stable_variables.keys()
        if start.key not in self._commands:
            if not is_supported_interpreter(command.argv[0], search_path):
                return list(start.argv)
            descriptor, path = tempfile.mkstemp(prefix="imports-", dir=self._fork_server.directory)
            os.close(descriptor)
            self._commands[start.key] = _RecordedCommand(command, stable_variables, Path(path))
        recorded = self._commands[start.key]
        if recorded.is_recording:
            self.recorded_start_count += 1
            recorded.volatile_variables |= volatile_variables
            return command.create_recording_argv(recorded.recording_path)
        if (
            recorded.group
            and _get_entry_point(command) == _get_entry_point(recorded.command)
            and stable_variables == recorded.stable_variables
            and all(
                module.variables.isdisjoint(volatile_variables) for module in recorded.group.modules
            )
        ):
            indexes = recorded.group.worker_indexes
            index = indexes.setdefault(start.worker_name, len(indexes)) + start.incarnation - 1
            template = self._get_template(recorded, index % TEMPLATES_PER_COMMAND)
            if template.is_usable():
                self.warm_start_count += 1
                name = os.fsencode(command.process_name)
                fields = (command.target_index, list(command.argv), dict(start.variables), name)
                return WarmStart(template, encode_message(*fields))
        return list(start.argv)

    def finish_recordings(self) -> dict[CommandKey, CommandRecording]:
        """Call this between trials. Return those of the commands that are warm from now on."""
        recordings = {}
        for key, recorded in self._commands.items():
            if recorded.is_recording:
                content = recorded.recording_path.read_bytes()
                self._finish_recording(recorded, content)
                if recorded.group:
                    recordings[key] = CommandRecording(
                        recorded.command,
                        recorded.stable_variables,
                        recorded.volatile_variables,
                        content,
                        str(self._fork_server.directory),
                    )
        return recordings

    def add_recordings(self, recordings: Mapping[CommandKey, CommandRecording]) -> None:
        """Make commands warm that another pool has recorded."""
        directory = self._fork_server.directory
        for key, (command, variables, volatile_names, content, origin) in recordings.items():
            variables = {
                name: value.replace(origin, str(directory)) for name, value in variables.items()
            }
            self._commands[key] = _RecordedCommand(command, variables, directory, volatile_names)
            self._finish_recording(self._commands[key], content)

    def reject_commands(self, keys: Iterable[CommandKey]) -> None:
        for key in keys:
            self._commands[key].group = None

    def list_templates(self) -> list[Template]:
        return [
            template for group in self._groups.values() for template in group.templates.values()
        ]

    def _finish_recording(self, recorded: _RecordedCommand, content: bytes) -> None:
        recorded.is_recording = False
        recorded.group = self._create_group(recorded, content)
        if recorded.group:
            self._get_template(recorded, 0)

    def _create_group(self, recorded: _RecordedCommand, content: bytes) -> _TemplateGroup | None:
        command = recorded.command
        records = recording.parse_recording(content)
        main_module = command.target if command.mode == "-m" else None
        modules = recording.select_modules(records, recorded.volatile_variables, main_module)
        if recording.depends_on_hash_seed(records):
            return None
        names = tuple(module.name for module in modules)
        # A spare has the flags of its parent, and `multiprocessing` does not pass all of them on.
        can_fork_spares = "multiprocessing.util" in names and not command.flags
        spare_count = recording.count_early_spawns(records) if can_fork_spares else 0
        key = (
            _get_entry_point(command),
            frozenset(recorded.stable_variables.items()),
            names,
            spare_count,
        )
        return self._groups.setdefault(key, _TemplateGroup(modules, spare_count))

    def _get_template(self, recorded: _RecordedCommand, index: int) -> Template:
        assert recorded.group
        templates = recorded.group.templates
        if index not in templates:
            templates[index] = Template(
                self._fork_server,
                recorded.command,
                recorded.stable_variables,
                recorded.group.modules,
                recorded.group.spare_count,
            )
        return templates[index]


def _get_entry_point(command: PythonCommand) -> Hashable:
    return command.argv[0], command.flags, command.mode, command.target
