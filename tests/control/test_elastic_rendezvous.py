import functools

from horovod._control.coordinator.elastic_rendezvous import ElasticRendezvous, JoinRequest
from horovod._control.health.events import Dismissed, Formed, LeftEarly, Shortage, StateLost


class Job:
    def __init__(self, size, min_workers):
        self.events, self.told, self.answers = [], [], {}
        self.rendezvous = ElasticRendezvous(min_workers, self.events.append, lambda worker, _: self.told.append(worker))
        self.rendezvous.expect(list(range(size)))
        self.apply(*range(size))

    def apply(self, *workers, has_state=True, missed=0, is_training=True):
        for worker in workers:
            reply = functools.partial(self.answers.__setitem__, worker)
            self.rendezvous.apply(worker, JoinRequest(None, has_state, missed, reply, is_training))

    def add(self, *workers):
        self.rendezvous.expect(list(workers))
        self.apply(*workers, has_state=False)


def test_survivors_do_not_wait_for_a_worker_that_is_starting():
    job = Job(3, min_workers=2)
    job.rendezvous.remove(0)
    job.rendezvous.expect([3])
    job.apply(2, 1)
    assert job.events == [Formed(0, [0, 1, 2]), Formed(1, [1, 2])]


def test_newcomers_that_start_together_cost_one_reset():
    job = Job(2, min_workers=1)
    job.rendezvous.expect([2, 3])
    job.apply(3, has_state=False)
    assert not job.told
    job.apply(2, has_state=False)
    assert job.told == [0, 1]
    job.apply(1, 0)
    assert job.events[-1] == Formed(1, [0, 1, 2, 3])


def test_too_few_wait_for_more():
    job = Job(2, min_workers=2)
    job.rendezvous.remove(0)
    job.apply(1)
    assert job.events[-1] == Shortage(1)
    job.add(2)
    assert job.events[-1] == Formed(1, [1, 2])


def test_the_last_holder_hands_the_state_over_before_it_leaves():
    job = Job(2, min_workers=1)
    job.rendezvous.retire(0)
    job.rendezvous.retire(1)
    job.apply(0, 1)
    job.add(2)
    job.rendezvous.review()
    job.apply(0, 2)
    assert job.events[1:] == [Dismissed(1), Shortage(0), Formed(1, [0, 2]), Dismissed(0), Formed(2, [2])]
    assert job.answers[0] == {"value": None}


def test_the_worker_that_missed_fewest_commits_comes_first():
    job = Job(4, min_workers=1)
    job.rendezvous.remove(3)
    job.apply(0, missed=5)
    job.apply(2, 1, missed=2)
    assert job.events[-1] == Formed(1, [1, 2, 0])


def test_training_never_restarts_from_a_newcomer():
    job = Job(1, min_workers=1)
    job.add(1)
    job.apply(0)
    job.rendezvous.remove(0)
    job.apply(1, has_state=False)
    assert job.events[-1] == StateLost()


def test_once_a_member_has_finished_nobody_joins_and_the_rest_may_be_few():
    job = Job(2, min_workers=2)
    job.rendezvous.remove(0, succeeded=True)
    job.add(2)
    job.apply(1, is_training=False)
    assert job.events[1:] == [Dismissed(2), Formed(1, [1])]


def test_a_clean_exit_is_a_loss_if_another_member_trains_on_before_or_after_it():
    job = Job(3, min_workers=2)
    job.rendezvous.remove(0, succeeded=True)
    job.apply(1)
    job.rendezvous.remove(2, succeeded=True)
    job.add(3)
    assert job.events[1:] == [LeftEarly(0), LeftEarly(2), Shortage(1), Formed(1, [1, 3])]
