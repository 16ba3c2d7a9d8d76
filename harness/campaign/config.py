"""Reads a campaign file and validates its keys, types and size. It loads no scenario.

Each error is a `BadInput` that locates the mistake in the file's own terms, such as `[[run]] 2`.
"""

import math
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ninelives.crash.redaction import redact_urls
from ninelives.harness.model.errors import BadInput, check_version
from ninelives.harness.model.formatting import format_suggestion
from ninelives.harness.storage.user_files import read_user_file

VERSION = 1
# The file is parsed in memory, so a wrong path, such as a history's, is refused by its size.
MAX_FILE_BYTES = 1 << 20
# Every cell is planned in memory before the first starts, and is listed in each summary.
MAX_CELLS = 100_000
# A year. The bound also excludes infinity.
MAX_DURATION_SECONDS = 366 * 24 * 3600

_AXES = ("scenarios", "stores", "faults", "workers", "seeds")

Seconds = Annotated[float, Meta(gt=0, le=MAX_DURATION_SECONDS)]
Argument = Annotated[str, Meta(min_length=1, pattern=r"\A[^\x00]*\Z")]
Arguments = Annotated[list[Argument], Meta(min_length=1)]
Seed = Annotated[int, Meta(ge=0, le=2**62)]


class SeedRange(Struct, frozen=True):
    first: Seed
    last: Seed


class MatrixConfig(Struct, frozen=True, kw_only=True):
    """One table. Its lists are the axes, and an omitted axis has the command's own default."""

    scenarios: Arguments
    stores: Arguments | None = None
    faults: Arguments | None = None
    workers: Annotated[list[int], Meta(min_length=1)] | None = None
    seeds: Annotated[list[Seed], Meta(min_length=1)] | SeedRange = msgspec.field(
        default_factory=lambda: [1]
    )

    flaw: Argument | None = None
    factory: Argument | None = None
    python: Argument | None = None
    app: Argument | None = None
    project: Argument | None = None
    workload: Argument | None = None

    @property
    def seed_values(self) -> Sequence[int]:
        seeds = self.seeds
        return range(seeds.first, seeds.last + 1) if isinstance(seeds, SeedRange) else seeds

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are set and are not axes."""
        items = msgspec.structs.asdict(self).items()
        return {key: value for key, value in items if key not in _AXES and value is not None}


class RunMatrix(MatrixConfig, frozen=True, kw_only=True):
    duration: Seconds | None = None


class ExploreMatrix(MatrixConfig, frozen=True, kw_only=True):
    budget: Seconds | None = None
    all: bool | None = None
    switches: Annotated[int, Meta(ge=0)] | None = None
    reuse: bool | None = None
    reduction: bool | None = None


class CampaignConfig(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    budget: Seconds = 3600
    jobs: int | None = None
    regressions: Argument | None = None
    send: list[Argument] = []
    trace: bool = True
    run: list[RunMatrix] = []
    explore: list[ExploreMatrix] = []


_TYPES_BY_LOCATION: dict[str, type[Struct]] = {
    "above the first table": CampaignConfig,
    "in [[run]]": RunMatrix,
    "in [[explore]]": ExploreMatrix,
}


def read_campaign_config(path: Path) -> CampaignConfig:
    content = read_user_file(path, "a campaign file", bytes, MAX_FILE_BYTES)
    try:
        fields = _parse_toml(content.decode("utf-8"))
        if isinstance(version := fields.get("version"), int):
            check_version(path, version, VERSION)
        return _convert_fields(fields)
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply") from error
    except ValueError as error:
        raise BadInput(f"{path}: {redact_urls(_format_validation_error(error))}") from error


def _parse_toml(text: str) -> dict[str, Any]:
    """An error names the offending character, which may be invisible, as a no-break space is."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if error.pos >= len(error.doc):
            raise
        raise ValueError(f"not valid TOML at {error.doc[error.pos]!a}: {error}") from error


def _convert_fields(fields: dict[str, Any]) -> CampaignConfig:
    _check_keys(fields, CampaignConfig, "")
    for name, matrix_type in (("run", RunMatrix), ("explore", ExploreMatrix)):
        if not isinstance(tables := fields.get(name, []), list):
            raise ValueError(f"write [[{name}]], with double brackets")
        for number, table in enumerate(tables, 1):
            _check_keys(table, matrix_type, f" in [[{name}]] {number}")
            if isinstance(table, dict):
                _check_keys(table.get("seeds"), SeedRange, f" in the seeds of [[{name}]] {number}")
    config = msgspec.convert(fields, CampaignConfig)
    _check_cell_count([*config.run, *config.explore])
    return config


def _check_keys(table: object, struct_type: type[Struct], location: str) -> None:
    if not isinstance(table, dict):
        return  # `msgspec.convert` reports a wrong type.
    valid_keys = struct_type.__struct_fields__
    for key in table:
        if key not in valid_keys:
            raise ValueError(f"unknown key {key!r}{location}{_format_key_hint(key, valid_keys)}")


def _format_key_hint(key: str, valid_keys: tuple[str, ...]) -> str:
    locations = [
        location
        for location, struct_type in _TYPES_BY_LOCATION.items()
        if key in struct_type.__struct_fields__
    ]
    if locations:
        return f"; it belongs {' or '.join(locations)}"
    return format_suggestion(key.lower(), valid_keys) or f"; the keys are {', '.join(valid_keys)}"


def _check_cell_count(matrices: list[MatrixConfig]) -> None:
    if not matrices:
        raise ValueError("it has no [[run]] and no [[explore]] table")
    cell_count = 0
    for matrix in matrices:
        if not matrix.seed_values:
            raise ValueError("seeds.last must not be less than seeds.first")
        axes = (matrix.scenarios, matrix.stores, matrix.faults, matrix.workers, matrix.seed_values)
        cell_count += math.prod(len(axis) for axis in axes if axis)
    if cell_count > MAX_CELLS:
        raise ValueError(f"its matrix has {cell_count:,} cells, and the limit is {MAX_CELLS:,}")


def _format_validation_error(error: ValueError) -> str:
    """Rewrite a msgspec location such as `$.run[0].seeds` as `seeds in [[run]] 1`."""
    problem, separator, location = str(error).replace(" | null", "").partition(" - at `$.")
    location = re.sub(
        r"(run|explore)\[(\d+)\]\.?(.*)",
        lambda match: f"{match[3]} in [[{match[1]}]] {int(match[2]) + 1}".removeprefix(" in "),
        location.removesuffix("`"),
    )
    return f"{location}: {problem}" if separator else problem
