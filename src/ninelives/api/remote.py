"""Prepares a resolved scenario for a Dask cluster: its files, and their names on a Dask worker.

The user's files are sent and named by relative paths. A `python` environment is not sent.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ninelives.api.resolve import ResolvedScenario
from ninelives.harness.execution.environment import serialize_for_worker
from ninelives.harness.executors.base import OpenExecutor
from ninelives.harness.executors.bundle import SourceBundle, create_bundle, relativize_commands
from ninelives.harness.executors.dask_client import open_dask_executor
from ninelives.harness.executors.remote_job import RemoteJob, open_remote_job_runner
from ninelives.harness.model.errors import BadInput
from ninelives.harness.model.result import Result
from ninelives.harness.model.scenario import Scenario
from ninelives.harness.user_code.source_files import Paths, find_command_files, find_command_modules


def list_scenario_files(resolved: ResolvedScenario) -> list[str]:
    references = (resolved.reference, resolved.options.get("factory"))
    sources = [reference.rpartition(":")[0] for reference in references if reference]
    files = [source for source in sources if source.endswith(".py")]
    modules = map(str, find_command_modules(resolved.scenario))
    return [*files, *find_command_files(resolved.scenario), *modules]


def bundle_scenario(resolved: ResolvedScenario, send: Paths) -> SourceBundle:
    return create_bundle([*list_scenario_files(resolved), *send])


def create_dask_opener(
    address: str, bundle: SourceBundle, jobs: int | None, jobs_per_thread: int = 1
) -> OpenExecutor:
    if jobs is not None:
        raise BadInput("--jobs does not apply with --scheduler: each Dask thread runs one job")
    return partial(open_dask_executor, address, bundle, jobs_per_thread=jobs_per_thread)


def relativize_reference(reference: str, base_directory: Path = Path()) -> str:
    """Rebase a FILE.py:NAME from `base_directory` to the current directory. Keep any other name."""
    file, _, name = reference.rpartition(":")
    return f"{os.path.relpath(base_directory / file)}:{name}" if file.endswith(".py") else reference


def make_absolute(python: str, base_directory: Path = Path()) -> str:
    """Keep a bare program name. A Dask worker must have a path's environment at the same path."""
    return str((base_directory / python).absolute()) if os.sep in python else python


def run_on_cluster(
    function: Callable[..., Result],
    scenario: Scenario | str,
    options: dict[str, Any],
    output_directory: Path,
    address: str,
    bundle: SourceBundle,
) -> Result:
    """Call `function(scenario, **options)` on one Dask worker, and fetch the files of its run."""
    options = dict(options)
    if options.get("factory"):
        options["factory"] = relativize_reference(options["factory"])
    if options.get("python"):
        options["python"] = make_absolute(options["python"])
    if options.get("project"):
        options["project"] = str(Path(options["project"]).absolute())
    if isinstance(scenario, str):
        scenario = relativize_reference(scenario)
    else:
        scenario = relativize_commands(scenario)
    job = RemoteJob(serialize_for_worker(partial(function, scenario, **options)), output_directory)
    with open_dask_executor(address, bundle, open_remote_job_runner) as executor:
        job_result = executor.run_job(job)
    return job_result.write_files(output_directory)
