"""Reads the YAML frontmatter of a Markdown file as JSON data.

PyYAML implements YAML 1.1, where `no` is false, `10:30` is 630 and a date is an object. Values must
reach a view unchanged, so plain scalars are resolved by YAML 1.2's core schema instead.
"""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from ninelives.engines.contracts.values import MAX_DEPTH, copy_json

# A file is read into memory whole, so this caps the memory that one file can use.
MAX_FILE_BYTES = 16 * 2**20

_FRONTMATTER = re.compile(r"(\s*^---[ \t]*\n.*?)^(---|\.\.\.)[ \t]*$", re.DOTALL | re.MULTILINE)
_CORE_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
}


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z"))
            for tag, pattern in _CORE_SCALARS.items()
        ]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line} has a key that is not a scalar")
            if key.value == "<<":
                raise ValueError(f"line {line} merges with `<<`, which YAML 1.2 does not have")
            if key.value in seen_keys:
                raise ValueError(f"line {line} repeats the key {key.value!r}")
            seen_keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_core_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 0 if node.value.startswith(("0o", "0x")) else 10)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_core_int)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None


def read_frontmatter(path: Path) -> dict[str, Any]:
    """Return the frontmatter of `path`. Raise ValueError if it is unreadable or invalid."""
    match = _FRONTMATTER.match(read_text(path))
    if match is None:
        raise ValueError("no frontmatter between two `---` lines at the top")
    try:
        _check_events(match[1])
        fields = copy_json(yaml.load(match[1], _Loader))
    except yaml.YAMLError as error:
        raise ValueError(
            " ".join(str(error).replace('in "<unicode string>",', "at").split())
        ) from None
    if not isinstance(fields, dict):
        raise ValueError("the frontmatter is not a mapping of keys to values")
    return fields


def _check_events(text: str) -> None:
    """Reject tags, and nesting deep enough to overflow the C stack in libyaml's recursion."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        if tag := getattr(event, "tag", None):
            raise ValueError(f"the tag {tag} has no meaning in JSON")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
