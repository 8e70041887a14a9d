"""Hostfiles and config files, as people save them."""

import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from horovod._errors import ArgumentError
from horovod._logging import launcher_logger
from horovod.runner._cli import build_parser
from horovod.runner._cli.config_file import parse_config
from horovod.runner._cli.tunables import TUNABLES
from horovod.runner._hosts.hostlist import fill_slots, parse_hostfile, parse_hosts
from horovod.runner._text_files import decode

log = launcher_logger({})
seeded = settings(derandomize=True, deadline=None, max_examples=100)
names = st.from_regex(r"[a-z][a-z0-9.-]{0,8}", fullmatch=True) | st.ip_addresses().map(str)
host_lists = st.dictionaries(names, st.integers(1, 64), min_size=1, max_size=4)
FORMS = ["{} slots={}", "{}:{}", "{}\tSlots = {}", "{}\xa0slots={} max_slots=99", "{} {}"]


def save(data, lines):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    end = pick("\n", "\r\n", "\r")
    text = end.join(line + pick("", " \t", "  # é", end, f"{end}# note") for line in lines) + pick("", end)
    return decode(text.encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")), "the file")


@seeded
@given(host_lists, st.data())
def test_a_hostfile_reads_the_same_however_it_is_saved(hosts, data):
    entries = [(f"[{name}]" if ":" in name else name, slots) for name, slots in hosts.items()]
    lines = [data.draw(st.sampled_from(FORMS)).format(*entry) for entry in entries]
    assert list(parse_hostfile(save(data, lines), "hosts").items()) == list(hosts.items())
    assert parse_hosts(", ".join(f"{name}:{slots}" for name, slots in entries)) == hosts


@seeded
@given(st.text("a1:[]%-@ =$;'\n", max_size=12) | st.text() | st.binary().map(lambda data: data.decode("latin-1")))
def test_any_text_gives_plain_names_or_a_clear_error(text):
    with contextlib.suppress(ArgumentError):
        assert all(re.fullmatch(r"[\w:][\w.:%@-]*", name) for name in parse_hostfile(text, "hosts"))
    with contextlib.suppress(ArgumentError):
        assert isinstance(parse_config(text, "job.yaml", log), dict)


@seeded
@given(host_lists, st.data())
def test_ranks_fill_hosts_in_order(hosts, data):
    size = data.draw(st.integers(1, sum(hosts.values())))
    *full, (last, count) = fill_slots(hosts, size).items()
    assert full == list(hosts.items())[: len(full)]
    assert 0 < count <= hosts[last] and count + sum(dict(full).values()) == size


@seeded
@given(st.binary())
def test_any_bytes_give_text_or_a_clear_error(data):
    with contextlib.suppress(ArgumentError):
        assert "\r" not in decode(data, "the file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["a:2\n", "# café\nn1 slots=2", "timeline:\n  filename: é.json\n", "x+Z/9-~{|}^=&%$#@!?"]
)
def test_short_files_are_decoded(text, encoding):
    assert decode(text.encode(encoding), "the file") == text


def test_utf_16_without_a_bom_is_refused():
    with pytest.raises(ArgumentError, match="save it as UTF-8"):
        decode("a:2".encode("utf-16-le"), "the file")


@pytest.mark.parametrize("text", ["filename: üüb本b.json\n", "a-.. # 日x", "日本:2", "\\\n"])
def test_valid_utf_8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode(), "the file") == text


def test_bare_names_count_each_time():
    assert parse_hostfile("a\nb\nA\nfd00::1\nfd00::1:2 slots=3", "f") == {"a": 2, "b": 1, "fd00::1": 1, "fd00::1:2": 3}


@pytest.mark.parametrize(
    "line", ["fd00::1:2", "b:2 slots=3", "b c", "b slots=two", "b:-1", "a slots=1", "4", "-b", "b;c"]
)
def test_an_unclear_line_is_named_by_number(line):
    with pytest.raises(ArgumentError, match="hosts, line 3"):
        parse_hostfile(f"a slots=1\n\n{line}", "hosts")


@seeded
@given(st.integers(0, 999), st.sampled_from(["  ", "\t", "    "]), st.data())
def test_a_config_file_reads_the_same_however_it_is_saved(size, indent, data):
    lines = ["params:", f"{indent}fusion_threshold_mb:\t{size}", "stall_check:", f"{indent}enabled: 'False'"]
    assert parse_config(save(data, lines), "job.yaml", log) == {"fusion_threshold_mb": size, "stall_check": False}


@pytest.mark.parametrize("line", ["  cycle_time_ms: 2", "  cache_capacity: -1", "cache_capacity: 1", " a: b: c"])
def test_a_bad_setting_is_named_by_line(line):
    with pytest.raises(ArgumentError, match=r"job\.yaml, line 3"):
        parse_config(f"params:\n  cycle_time_ms: 1\n{line}", "job.yaml", log)


def test_a_misspelt_setting_earns_a_warning(capsys):
    assert parse_config("params:\n  fusion_treshold_mb: 1", "job.yaml", log) == {}
    assert "did you mean params.fusion_threshold_mb" in capsys.readouterr().err


def test_the_manual_lists_every_flag_and_variable():
    manual = set(re.findall(r"[\w-]+", (Path(__file__).parents[3] / "docs/launcher.md").read_text()))
    flags = {flag.replace("--no-", "--") for flag in re.findall(r" (--[a-z-]+[a-z])\b", build_parser().format_help())}
    assert (flags | {tunable.variable for tunable in TUNABLES}) - manual == set()


def test_the_help_gives_a_default_for_every_flag_that_shapes_a_job():
    parser = build_parser()
    groups = [group for group in parser._action_groups if not group.title.startswith(("options", "look at"))]
    actions = [action for group in groups for action in group._group_actions if action.option_strings]
    lacking = [action.option_strings[-1] for action in actions if "(default: " not in action.help]
    assert lacking == ["--num-proc", "--log-with-timestamp", "--log-without-timestamp"]
    assert "--cycle-time-ms" in parser.epilog and "--checks" not in parser.epilog
