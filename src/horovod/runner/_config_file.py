"""Horovod's YAML config file."""

from __future__ import annotations

import difflib
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from horovod._errors import ArgumentError
from horovod.runner._tunables import TUNABLES, switch

_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    tunable.key: (tunable.name, tunable.read) for tunable in TUNABLES
} | {
    "logging.with_timestamp": ("log_hide_timestamp", lambda text: not switch(text)),
    "controller": ("controller", str),
}
_SECTIONS = {key.partition(".")[0] for key in _SETTINGS if "." in key}


def parse_config(text: str, source: str) -> dict[str, Any]:
    """The options that the file sets, by their names on the command line."""
    options: dict[str, Any] = {}
    for key, line, node in _leaves(_compose(text, source)):
        place = f"{source}, line {line}: {key}"
        if key not in _SETTINGS:
            _pass_over(key, place)
            continue
        name, read = _SETTINGS[key]
        try:
            if not isinstance(node, yaml.ScalarNode):
                raise ValueError("needs a single value")
            value = read(node.value.strip())
            if options.setdefault(name, value) != value:
                raise ValueError("was given another value above; keep one")
        except ValueError as error:
            raise ArgumentError(f"{place} {error}") from None
    return options


def _pass_over(key: str, place: str) -> None:
    """Horovod lets other programs' keys share the file, but one of ours that is out of place would be lost."""
    last = key.rpartition(".")[2]
    if key in _SECTIONS:
        raise ArgumentError(f"{place} is a section; put `name: value` lines under it, indented")
    homes = [known for known in _SETTINGS if known.rpartition(".")[2] == last]
    if homes and ("." not in key or key.partition(".")[0] in _SECTIONS):
        raise ArgumentError(f"{place} is out of place; indent it to make {' or '.join(homes)}")
    guess = "".join(f"; did you mean {known}?" for known in difflib.get_close_matches(key, _SETTINGS, 1))
    print(f"horovodrun: {place} is not a setting, and is ignored{guess}", file=sys.stderr)


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(textwrap.dedent(text.expandtabs()), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise ArgumentError(f"{place}: {getattr(error, 'problem', error)}; the file must be YAML") from None
    if root is not None and not _is_null(root) and not isinstance(root, yaml.MappingNode):
        raise ArgumentError(f"{source}, line {root.start_mark.line + 1}: expected a section, such as `params:`")
    return root


def _leaves(node: yaml.Node | None, section: str = "") -> Iterator[tuple[str, int, yaml.Node]]:
    for name, value in node.value if isinstance(node, yaml.MappingNode) else []:
        key = section + str(name.value).strip().lower().replace("-", "_")
        if isinstance(value, yaml.MappingNode) and not section:
            yield from _leaves(value, f"{key}.")
        elif not _is_null(value):
            yield key, name.start_mark.line + 1, value


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
