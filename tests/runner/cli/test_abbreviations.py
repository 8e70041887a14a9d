"""The launcher's flags may be abbreviated, and the command's flags are never read."""

import pytest

from horovod.runner._cli.arguments import parse_command_line


@pytest.mark.parametrize("flag", ["--checkpoint", "--output", "--max", "--log=1", "--no"])
def test_the_commands_flags_stay_its_own(flag):
    assert parse_command_line(["-np", "2", "train", flag, "x"]).command == ["train", flag, "x"]


def test_a_short_form_keeps_its_meaning_when_flags_are_added():
    options = parse_command_line(["--num-p=2", "--output", "logs", "--max-r", "3", "--verb", "train", "--output"])
    assert (options.num_proc, options.output_filename, options.max_restarts, options.verbose) == (2, "logs", 3, True)
    assert options.command == ["train", "--output"] and parse_command_line(["--check"]).check_build


@pytest.mark.parametrize(("flag", "words"), [("--checkpoint", "ambiguous option"), ("--nothing", "unrecognized")])
def test_a_flag_that_names_none_or_several_is_refused(capsys, flag, words):
    with pytest.raises(SystemExit):
        parse_command_line(["-np", "2", flag, "train"])
    assert words in capsys.readouterr().err
