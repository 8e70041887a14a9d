"""Reading YAML into nodes, within limits that also hold once its aliases are expanded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from horovod._errors import ArgumentError

MOST_BYTES = 256 << 10
MOST_LEVELS = 32
MOST_VALUES = 10_000
_MERGE = "tag:yaml.org,2002:merge"


class _Extent(NamedTuple):
    levels: int
    values: int
    characters: int


class BoundedLoader(yaml.SafeLoader):
    """Raises ArgumentError as soon as a document passes a limit."""

    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._extents: dict[yaml.Node, _Extent] = {}  # of each node that is complete
        self._level = self._values = self._characters = 0
        self.aliased: set[yaml.Node] = set()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        place = f"{self._source}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._extents:
                raise ArgumentError(f"{place}: the alias *{event.anchor} is inside its own anchor; remove it")
            self.aliased.add(node)
            self._count(self._extents[node], place)
            return node
        values, characters = self._values, self._characters
        self._count(_Extent(1, 1, len(getattr(event, "value", ""))), place)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        levels = 1 + max((self._extents[child].levels for child in _children(node)), default=0)
        self._extents[node] = _Extent(levels, self._values - values, self._characters - characters)
        return node

    def _count(self, extent: _Extent, place: str) -> None:
        self._values += extent.values
        self._characters += extent.characters
        if self._level + extent.levels > MOST_LEVELS:
            raise ArgumentError(f"{place}: the file is nested more than {MOST_LEVELS} levels deep; settings need two")
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            raise ArgumentError(
                f"{place}: the file has more than {MOST_VALUES:,} keys and values, or {MOST_BYTES >> 10} KiB of them, "
                "with each alias written out; keep only the settings in it"
            )


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def entries(mapping: yaml.MappingNode, source: str) -> Iterator[tuple[str, int, yaml.Node]]:
    """Yield each key in its plain spelling, with its line and value. A merge key (`<<`) adds the missing keys."""
    taken: set[str] = set()
    merged: list[yaml.Node] = []
    for name, value in mapping.value:
        if name.tag == _MERGE:
            merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
        else:
            key = name.value.strip().lower().replace("-", "_") if isinstance(name, yaml.ScalarNode) else "?"
            taken.add(key)
            yield key, name.start_mark.line + 1, value
    for other in merged:
        if not isinstance(other, yaml.MappingNode):
            raise ArgumentError(f"{source}, line {other.start_mark.line + 1}: `<<` merges only `name: value` lines")
        missing = [entry for entry in entries(other, source) if entry[0] not in taken]
        taken.update(key for key, _, _ in missing)
        yield from missing
