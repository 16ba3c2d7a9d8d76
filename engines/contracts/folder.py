"""Loads a collection from a directory of Markdown files and the JSON schemas they reference.

A schema reference never resolves outside the collection's directory.
"""

import json
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ninelives.engines.contracts.collection import Collection
from ninelives.engines.contracts.errors import ContractError, ContractErrorCode
from ninelives.engines.contracts.fields import get_field, split_pointer
from ninelives.engines.contracts.frontmatter import read_frontmatter, read_text
from ninelives.engines.contracts.schema import ReadSchema
from ninelives.engines.contracts.values import copy_json


def load_collection(folder: str | PathLike[str]) -> Collection:
    """Load every Markdown file under `_contracts/` and `_types/` in the directory `folder`."""
    root = Path(folder).resolve()
    if not (root / "_contracts").is_dir():
        raise ContractError("data_contract_not_found", f"{root} has no _contracts directory")
    collection = Collection()
    _load_files(root, "_contracts", collection.add_contract)
    _load_files(root, "_types", collection.add_type)
    return collection


def load_record(path: str | PathLike[str]) -> dict[str, Any]:
    return _load_frontmatter(Path(path), "data_contract_record_invalid")


def _load_frontmatter(path: Path, code: ContractErrorCode) -> dict[str, Any]:
    try:
        return read_frontmatter(path)
    except ValueError as error:
        raise ContractError(code, f"{path}: {error}") from None


def _load_files(root: Path, subdirectory: str, add: Callable[[object, ReadSchema], object]) -> None:
    # Skip dotfiles, which editors and macOS create beside the files that they save.
    for path in sorted((root / subdirectory).rglob("[!.]*.md")):
        frontmatter = _load_frontmatter(path, "invalid_data_contract")
        try:
            add(frontmatter, partial(_read_schema, root, path.parent))
        except ContractError as error:
            raise ContractError(error.code, f"{path}: {error.message}") from None


def _read_schema(root: Path, directory: Path, reference: str) -> Any:
    parts = urlsplit(reference)
    path = (directory / unquote(parts.path)).resolve()
    if parts.scheme or parts.netloc or not path.is_relative_to(root):
        raise ValueError(f"{reference!r} is not a file inside the collection")
    try:
        document = copy_json(json.loads(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{reference!r}: {error}") from None
    schema = get_field(document, split_pointer(unquote(parts.fragment)))
    if not isinstance(schema, dict) or parts.fragment[:1] not in ("", "/"):
        raise ValueError(f"{reference!r} names no schema")
    return schema
