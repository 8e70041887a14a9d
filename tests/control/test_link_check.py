import pytest

from horovod._control.health.link_check import hosts_to_drop


@pytest.mark.parametrize(
    ("cut", "sizes", "holders", "dropped"),
    [
        ("ab", [1, 1, 1], "abc", "b"),  # the younger of two
        ("ab ac", [1, 1, 1], "abc", "a"),  # the one that is cut off, though it has rank 0
        ("ab", [1, 4, 1], "abc", "a"),  # the smaller
        ("ab ac", [1, 4, 4], "a", "cb"),  # never the state
        ("ab bc", [1, 1, 1], "ab", "b"),  # A newcomer stays if the host that it cannot reach goes anyway.
    ],
)
def test_which_hosts_are_dropped(cut, sizes, holders, dropped):
    links = [tuple(link) for link in cut.split()]
    assert hosts_to_drop(links, dict(zip("abc", sizes, strict=True)), set(holders)) == list(dropped)
