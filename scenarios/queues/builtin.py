"""The presets as built-in scenarios, as in `ninelives explore rq`."""

import importlib
from functools import partial

from ninelives.harness.model.scenario import Scenario
from ninelives.scenarios.catalog import BuildOptions, BuiltinScenario

_PYTHON_OPTIONS = ("python", "app", "workload")
_PROJECT_OPTIONS = ("project", "workload")
_PRESETS = {
    "arq": ("redis", _PYTHON_OPTIONS),
    "bullmq": ("redis", _PROJECT_OPTIONS),
    "celery": ("redis", _PYTHON_OPTIONS),
    "dbos": ("postgres", _PYTHON_OPTIONS),
    "dramatiq": ("redis", _PYTHON_OPTIONS),
    "graphile-worker": ("postgres", _PROJECT_OPTIONS),
    "pg-boss": ("postgres", _PROJECT_OPTIONS),
    "pgqueuer": ("postgres", _PYTHON_OPTIONS),
    "procrastinate": ("postgres", _PYTHON_OPTIONS),
    "rq": ("redis", _PYTHON_OPTIONS),
    "sidekiq": ("redis", _PROJECT_OPTIONS),
}


def _build_scenario(name: str, options: BuildOptions) -> Scenario:
    preset = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    arguments = {"workload": "startup" if options.exploring else "single"}
    for option in (*_PRESETS[name][1], "workers"):
        if (value := getattr(options, option)) is not None:
            arguments[option] = value
    scenario: Scenario = preset.scenario(**arguments)
    return scenario


SCENARIOS = [
    BuiltinScenario(
        name=name, build=partial(_build_scenario, name), stores=(store,), extra_options=options
    )
    for name, (store, options) in _PRESETS.items()
]
