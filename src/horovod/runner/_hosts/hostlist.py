"""Lists of hosts, from -H or a hostfile, and the ranks that each host gets."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable

from horovod._errors import ArgumentError

MOST_RANKS = 65_536
_MOST_LINES = 2 * MOST_RANKS
_LONGEST_ENTRY = 1024
_MOST_HOSTS_SHOWN = 16
# A name must hold nothing that ssh could take for an option, or a ProxyCommand's shell for code.
_NAME = re.compile(r"(\w[\w.-]*@)?(?!\d+$)\w[\w.-]*", re.ASCII)
_ZONE = re.compile(r"[\w.-]*", re.ASCII)
_FORMS = "write `host slots=N`, `host:N` or `host`, one host to an entry"


def parse_hosts(text: str, default_slots: int = 1) -> dict[str, int]:
    """Read `a:2,b:2`. A host named twice gets the slots of both."""
    entries = ((f"-H, entry {number}", entry) for number, entry in enumerate(text.split(","), 1))
    return _collect(entries, "-H", default_slots, counts_add_up=True)


def parse_hostfile(text: str, source: str, default_slots: int = 1) -> dict[str, int]:
    """Read one host a line. A bare name counts each time it appears, as in a PBS node file."""
    if text.count("\n") > _MOST_LINES:
        raise ArgumentError(f"{source} has more than {_MOST_LINES:,} lines; list each host once, as `host slots=N`")
    lines = enumerate(text.split("\n"), 1)
    entries = ((f"{source}, line {number}", line.partition("#")[0]) for number, line in lines)
    return _collect(entries, source, default_slots, counts_add_up=False)


def parse_discovered(text: str, source: str, default_slots: int = 1) -> dict[str, int]:
    """Read a discovery script's output. It is a hostfile, except that a repeated line counts once."""
    lines = [line.strip() for line in text.split("\n")]
    firsts = {line: number for number, line in reversed(list(enumerate(lines)))}
    once = (line if firsts[line] == number else "" for number, line in enumerate(lines))
    return parse_hostfile("\n".join(once), source, default_slots)


def fill_slots(slots: dict[str, int], size: int) -> dict[str, int]:
    """Give ranks to the hosts in order. Hosts that get none are left out."""
    if size > (total := sum(slots.values())):
        listed = ", ".join(f"{name}:{count}" for name, count in list(slots.items())[:_MOST_HOSTS_SHOWN])
        listed += ", ..." * (len(slots) > _MOST_HOSTS_SHOWN)
        raise ArgumentError(
            f"{size} ranks do not fit in {total} slot{'s' * (total != 1)} ({listed}); "
            f"lower -np, or list more slots, as in host:{size}"
        )
    ranks = {}
    for name, count in slots.items():
        if size > 0:
            ranks[name] = min(count, size)
        size -= count
    return ranks


def _collect(entries: Iterable[tuple[str, str]], source: str, default: int, counts_add_up: bool) -> dict[str, int]:
    slots: dict[str, int] = {}
    spellings: dict[str, str] = {}
    counted = set()
    for place, entry in entries:
        if not (entry := entry.strip()):
            continue
        try:
            name, count = _parse_entry(entry)
            name = spellings.setdefault(name.lower(), name)
            if count is not None:
                counted.add(name)
            if name in slots and name in counted and not counts_add_up:
                raise ValueError("the host is listed already; keep one line for it, with all of its slots")
        except ValueError as error:
            raise ArgumentError(f"{place}: {entry[:100]!r}: {error}") from None
        slots[name] = slots.get(name, 0) + (default if count is None else count)
    if not any(slots.values()):
        raise ArgumentError(f"{source} lists no host with a slot; {_FORMS}")
    return {name: count for name, count in slots.items() if count}


def _parse_entry(entry: str) -> tuple[str, int | None]:
    entry = " ".join(entry.split())
    if len(entry) > _LONGEST_ENTRY:
        raise ValueError(f"the entry has more than {_LONGEST_ENTRY:,} characters; {_FORMS}")
    separators = r" ?([=:]) ?" if entry.count(":") == 1 else r" ?(=) ?"
    first, *words = re.sub(separators, r"\1", entry).split()
    counts, limits = [], []
    for word in words:
        key, _, value = word.lower().rpartition("=")
        if key == "slots" or (not key and value.isdecimal()):
            counts.append(value)
        elif key in ("max_slots", "max-slots"):
            limits.append(value)
        else:
            raise ValueError(f"cannot read {word[:40]!r}; {_FORMS}")
    name, suffix = _split_address(first, has_count=bool(counts or limits))
    counts = counts + suffix or limits
    if len(counts) > 1:
        raise ValueError("the slots are given twice; keep one count")
    if counts and not re.fullmatch(r"[0-9]{1,9}", counts[0]):
        raise ValueError(f"the slots must be a whole number; {_FORMS}")
    return name, int(counts[0]) if counts else None


def _split_address(word: str, has_count: bool) -> tuple[str, list[str]]:
    if (bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", word)) and _is_ipv6(bracketed[1]):
        return bracketed[1], [] if bracketed[2] is None else [bracketed[2]]
    head, colon, tail = word.rpartition(":")
    if _is_ipv6(word):
        if not has_count and tail.isdecimal() and _is_ipv6(head):
            raise ValueError(f"this is ambiguous; write [{head}]:{tail} for {tail} slots, or [{word}] for one address")
        return word, []
    name, suffix = (head, [tail]) if colon else (word, [])
    if not _NAME.fullmatch(name) and not _is_ipv6(name):
        raise ValueError(f"a host name has only letters, digits, '.', '_' and '-', and no '-' first; {_FORMS}")
    return name, suffix


def _is_ipv6(text: str) -> bool:
    try:
        return bool(_ZONE.fullmatch(ipaddress.IPv6Address(text).scope_id or ""))
    except ValueError:
        return False
