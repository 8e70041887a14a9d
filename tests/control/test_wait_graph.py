from hypothesis import given, settings
from hypothesis import strategies as st

from horovod._control.health.status import Status, Wait, name_group
from horovod._control.health.wait_graph import WaitGraph
from horovod._control.match_rules import JOIN, PLAIN
from horovod.torch._gradients.metadata import PASS, STEP

RUNNING = Status()


def blocked(key, group="", rule=PLAIN, asked=()):
    return Status(waits=[Wait(group, key, rule, key, "", 9)], asked={group: [key, *asked]}, blocked_seconds=9)


def graph(*statuses):
    return WaitGraph({rank: each for rank, each in enumerate(statuses) if each}, len(statuses))


def test_a_cycle_is_a_deadlock_whatever_a_third_rank_does():
    assert graph(blocked("a"), blocked("b"), RUNNING).deadlocked(3) == {0, 1}
    assert not graph(blocked("a"), blocked("b"), RUNNING).deadlocked(10)


def test_a_request_that_is_not_waited_for_still_counts():
    assert not graph(blocked("a", asked=["b"]), blocked("b"), RUNNING).deadlocked(3)


def test_a_soft_wait_is_stuck_only_when_its_whole_set_is():
    assert not graph(blocked("backward", rule=PASS), blocked("metric"), RUNNING).deadlocked(3)
    assert graph(blocked("step", rule=STEP), blocked("metric"), RUNNING).deadlocked(3) == {0, 1}


def test_a_joined_rank_stands_in_for_its_own_set_only():
    assert not graph(blocked("join", rule=JOIN), blocked("a"), RUNNING).deadlocked(3)
    assert graph(blocked("join", rule=JOIN), blocked("a", "0,1"), RUNNING).deadlocked(3) == {0, 1}


def test_the_late_rank_is_found_through_those_that_wait_for_it():
    first = blocked("a", "0,1")
    assert graph(first, blocked("b", "1,2"), None).late(first.waits) == {2}


@st.composite
def jobs(draw):
    size = draw(st.integers(2, 6))
    statuses = []
    for rank in range(size):
        members = sorted(draw(st.sets(st.integers(0, size - 1))) | {rank})
        group = name_group(members, len(members) == size)
        statuses.append(draw(st.sampled_from([RUNNING, blocked("a", group), blocked("b", group)])))
    return statuses


@settings(derandomize=True, deadline=None, max_examples=300)
@given(jobs())
def test_deadlocked_are_those_that_a_simulation_cannot_free(statuses):
    waits = {rank: status.waits[0] for rank, status in enumerate(statuses) if status.waits}
    for _ in statuses:
        for rank, wait in list(waits.items()):
            members = map(int, wait.group.split(",")) if wait.group else range(len(statuses))
            # A rank that is free may go on to make any request.
            if all(waits.get(member, wait)[:2] == wait[:2] for member in members):
                del waits[rank]
    assert graph(*statuses).deadlocked(3) == set(waits)
