"""The placeholders and the environment variables of a worker's or a probe's process.

Both get the same ones, so that a probe command finds the services as a worker does.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ninelives.harness.model.scenario import substitute_placeholders
from ninelives.harness.services import create_password_variables
from ninelives.workers.context import PORT_VARIABLE

CACHE_DIRECTORY_NAME = "cache"


class Placeholders(NamedTuple):
    url: str  # Empty unless the scenario has exactly one store.
    urls: Mapping[str, str]
    namespace: str
    shared_directory: str  # `ctx.folder`, which is a child of `Environment.directory`.
    trial_id: str
    port: int | None = None  # Only of a process that serves HTTP.

    def create_argv(self, command: Sequence[str | os.PathLike[str]]) -> list[str]:
        return [self._substitute(argument) for argument in command]

    def create_variables(
        self, private_urls: Mapping[str, str], overrides: Mapping[str, str]
    ) -> dict[str, str]:
        """`private_urls` have the passwords that `urls` may lack. `overrides` may have
        placeholders."""
        variables = {
            "NINELIVES_URL": self.url,
            "NINELIVES_NAMESPACE": self.namespace,
            "NINELIVES_TRIAL_ID": self.trial_id,
            "NINELIVES_FOLDER": self.shared_directory,
        }
        if self.port:
            variables[PORT_VARIABLE] = str(self.port)
        for name, url in private_urls.items():
            variables |= create_password_variables(url, self.urls[name])
        return variables | self.substitute_variables(overrides)

    def substitute_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._substitute(value) for name, value in variables.items()}

    def _substitute(self, text: str | os.PathLike[str]) -> str:
        values = {
            "url": self.url,
            **{f"url:{name}": url for name, url in self.urls.items()},
            "namespace": self.namespace,
            "trial_id": self.trial_id,
            "folder": self.shared_directory,
            "cache": str(Path(self.shared_directory).with_name(CACHE_DIRECTORY_NAME)),
        }
        if self.port:
            values["port"] = str(self.port)
        return substitute_placeholders(text, values)
