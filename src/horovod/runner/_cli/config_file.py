"""Horovod's YAML config file."""

from __future__ import annotations

import difflib
import logging
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from horovod._errors import ArgumentError
from horovod._settings import SWITCH, Parser
from horovod.runner._cli.bounded_yaml import MOST_BYTES, BoundedLoader, entries
from horovod.runner._cli.tunables import TUNABLES
from horovod.runner._text_files import read_text

_SETTINGS: dict[str, tuple[str, Parser]] = {tunable.key: (tunable.name, tunable.read) for tunable in TUNABLES} | {
    "logging.with_timestamp": ("log_hide_timestamp", SWITCH._replace(convert=lambda text: not SWITCH(text))),
    "controller": ("controller", Parser(str, "a name")),
}
_SECTIONS = {key.partition(".")[0] for key in _SETTINGS if "." in key}
_NULL = "tag:yaml.org,2002:null"
_LONGEST_KEY = 100  # The rest of a key is neither shown nor compared with the known ones.


def read_config(path: str, log: logging.Logger) -> dict[str, Any]:
    return parse_config(read_text(path, "config file", MOST_BYTES), path, log)


def parse_config(text: str, source: str, log: logging.Logger) -> dict[str, Any]:
    """Return the options that the file sets, under the names that the command line's parser gives them."""
    options: dict[str, Any] = {}
    for key, line, node in _leaves(text, source):
        if node.tag == _NULL:
            continue
        place = f"{source}, line {line}: {key}"
        if key not in _SETTINGS:
            _handle_unknown_key(key, place, log)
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


def _handle_unknown_key(key: str, place: str, log: logging.Logger) -> None:
    """Warn of an unknown key, since Horovod lets other programs share the file. Raise for a misplaced key of ours."""
    last = key.rpartition(".")[2]
    if key in _SECTIONS:
        raise ArgumentError(f"{place} is a section; put `name: value` lines under it, indented")
    homes = [known for known in _SETTINGS if known.rpartition(".")[2] == last]
    if homes and ("." not in key or key.partition(".")[0] in _SECTIONS):
        raise ArgumentError(f"{place} is out of place; indent it to make {' or '.join(homes)}")
    guess = "".join(f"; did you mean {known}?" for known in difflib.get_close_matches(key, _SETTINGS, 1))
    log.warning(f"{place} is not a setting, and is ignored{guess}")


def _compose(text: str, source: str) -> tuple[yaml.Node | None, set[yaml.Node]]:
    """Return the document, and those of its nodes that an alias refers to."""
    try:
        loader = BoundedLoader(textwrap.dedent(text.expandtabs()), source)
        root = loader.get_single_node()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise ArgumentError(f"{place}: {getattr(error, 'problem', error)}; the file must be YAML") from None
    if root is not None and root.tag != _NULL and not isinstance(root, yaml.MappingNode):
        raise ArgumentError(f"{source}, line {root.start_mark.line + 1}: expected a section, such as `params:`")
    return root, loader.aliased


def _leaves(text: str, source: str) -> Iterator[tuple[str, int, yaml.Node]]:
    root, aliased = _compose(text, source)
    if isinstance(root, yaml.MappingNode):
        for section, line, node in entries(root, source):
            section = section[:_LONGEST_KEY]
            if not isinstance(node, yaml.MappingNode):
                yield section, line, node
            elif section in _SECTIONS or node not in aliased:  # Any other section only holds an anchor.
                yield from ((f"{section}.{key[:_LONGEST_KEY]}", at, value) for key, at, value in entries(node, source))
