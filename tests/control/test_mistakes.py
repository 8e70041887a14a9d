"""How the coordinator compares the ranks' samples."""

import pytest

from horovod._control.health.mistakes import GRADIENTS, SETTINGS, UNREDUCED, MistakeFinder, Sample


def warnings_for(topic, steps, size, is_finished=False):
    """`steps` has a list for each step, with the value of each rank that sends one."""
    notices = []
    finder = MistakeFinder(notices.append)
    for step, values in enumerate(steps, 1):
        for rank, value in enumerate(values):
            finder.add(rank, Sample(topic, "series", size, rank, step, step, {"w": value}, "Fix it."))
    return finder.finish() if is_finished else [notice.text for notice in notices]


def test_settings_that_differ_are_reported_once():
    (warning,) = warnings_for(SETTINGS, [[1, 1, 1], [7, 8, 7], [7, 8, 7]], 3)
    assert warning.startswith("After step 2, the optimizer's settings differ") and "8 on rank 1" in warning


def test_ranks_are_compared_while_another_has_joined():
    assert not warnings_for(SETTINGS, [[1, 2]], size=3)
    assert warnings_for(SETTINGS, [[1, 2]], size=3, is_finished=True)
    assert warnings_for(SETTINGS, [[1, 2], [3, 3], [4, 4], [5, 5]], size=3)


@pytest.mark.parametrize(
    ("steps", "is_mistake"),
    [
        ([[1, 1], [2, 2], [3, 3]], True),
        ([[1, 1]] * 4, False),
        ([[0, 9], [1, 1], [2, 2], [3, 3]], False),
        ([[1], [2], [3]], False),
    ],
)
def test_gradients_must_be_equal_on_all_ranks_and_change_between_steps(steps, is_mistake):
    assert bool(warnings_for(GRADIENTS, steps, size=2, is_finished=True)) == is_mistake


def test_one_rank_may_train_something_by_itself():
    assert not warnings_for(UNREDUCED, [[None]], size=2, is_finished=True)
