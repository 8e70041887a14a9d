import copy

from hypothesis import given
from hypothesis import strategies as st

from horovod._control.match_rules import JOIN, PLAIN, STRICT
from horovod._core.engine.planner import ELSEWHERE, Matched, Mismatch, RequestMatcher, Withdrawn
from horovod.torch._gradients.metadata import BUCKET, PASS, STEP

QUIET = ((), None)


def ask(name, rule=PLAIN, spec="same", blocking=False, kind="op"):
    return (((kind, name), spec, rule, None),), (kind, name) if blocking else None


@st.composite
def schedules(draw):
    """Each rank submits every name once, in its own order, spread over rounds. Some names get odd specs."""
    size, count, rounds = draw(st.integers(1, 5)), draw(st.integers(0, 8)), draw(st.integers(1, 6))
    odd = draw(st.sets(st.tuples(st.integers(0, size - 1), st.integers(0, 7)), max_size=3))
    tables = [[([], None) for _ in range(size)] for _ in range(rounds)]
    for rank in range(size):
        for name in draw(st.permutations(range(count))):
            request = (("op", name), (rank, name) in odd, PLAIN, (rank, name))
            tables[draw(st.integers(0, rounds - 1))][rank][0].append(request)
    return size, tables


@given(schedules())
def test_each_name_is_settled_once_in_the_round_of_its_last_request(schedule):
    size, tables = schedule
    planner, seen = RequestMatcher(size), {}
    for table in tables:
        for rank, (requests, _) in enumerate(table):
            for key, spec, _, _ in requests:
                seen.setdefault(key, {})[rank] = spec
        complete = {key: seen.pop(key) for key in list(seen) if len(seen[key]) == size}
        actions = planner.advance(table)
        assert sorted(action.key for action in actions) == sorted(complete)
        for action in actions:
            specs = complete[action.key]
            if len(set(specs.values())) == 1:
                assert action == Matched(action.key, specs[0], {rank: (rank, action.key[1]) for rank in range(size)})
            else:
                assert {rank: spec for (_, spec), ranks in action.sides.items() for rank in ranks} == specs
    assert not planner.unmatched


@given(schedules())
def test_the_same_rounds_give_the_same_plans_and_are_left_unchanged(schedule):
    size, tables = schedule
    before, first, second = copy.deepcopy(tables), RequestMatcher(size), RequestMatcher(size)
    assert [first.advance(table) for table in tables] == [second.advance(table) for table in copy.deepcopy(tables)]
    assert tables == before


@given(st.lists(st.sampled_from([PLAIN, BUCKET, PASS, STEP, JOIN]), min_size=2, max_size=6))
def test_blocked_ranks_are_left_waiting_only_in_a_true_deadlock(rules):
    planner = RequestMatcher(len(rules))
    actions = planner.advance([ask(rule, rule, blocking=True) for rule in rules])
    if PLAIN in rules and set(rules) - {PLAIN, JOIN}:
        soft = {BUCKET, PASS} & set(rules)
        assert actions == ([Withdrawn(("op", min(soft)))] if soft else [])
    else:
        assert [(type(action), action.key) for action in actions] == [(Matched, ("op", min(rules)))]


def test_a_rank_that_is_only_late_releases_nothing():
    planner = RequestMatcher(2)
    assert planner.advance([ask("pass", PASS, blocking=True), ask("metric")]) == []
    assert planner.advance([QUIET, ((), ("op", "metric"))]) == [Withdrawn(("op", "pass"))]


def test_a_rank_blocked_in_another_set_releases_a_pass_for_that_round_only():
    planner = RequestMatcher(2)
    assert planner.advance([ask("pass", PASS, blocking=True), ((), ELSEWHERE)]) == [Withdrawn(("op", "pass"))]
    assert planner.advance([ask("pass", PASS, blocking=True), QUIET]) == []


def test_buckets_run_before_their_pass():
    bucket, ended = ask(0, BUCKET)[0], ask("pass", PASS)[0]
    actions = RequestMatcher(2).advance([(ended, None), (bucket + ended, None)])
    assert [action.key for action in actions] == [("op", 0), ("op", "pass")]


def test_a_joined_rank_cannot_shadow_for_a_strict_request():
    (action,) = RequestMatcher(2).advance([ask("join", JOIN), ask("gather", STRICT)])
    assert isinstance(action, Mismatch) and action.joined == [0]


@given(st.lists(st.lists(st.integers(0, 3), min_size=6, max_size=6), min_size=2, max_size=4))
def test_requests_that_all_ranks_make_in_one_order_run_in_that_order(cycles_by_rank):
    planner, ran = RequestMatcher(len(cycles_by_rank)), []
    for cycle in range(4):
        names = [[name for name, at in enumerate(sorted(cycles)) if at == cycle] for cycles in cycles_by_rank]
        table = [([(("op", name), "same", PLAIN, None) for name in own], None) for own in names]
        ran += [action.key[1] for action in planner.advance(table)]
    assert ran == list(range(6))
