"""horovod.ray on a real cluster of two nodes, with two CPUs and one. The first also claims two GPUs."""

import contextlib
import io
import os
import runpy
import signal
import sys
from unittest import mock

import pytest
from sealed import EXAMPLES, inside, job_processes, sealed, shared_memory  # noqa: F401

from horovod.common.exceptions import HorovodInternalError
from waiting import wait_until

ray = pytest.importorskip("ray")

from horovod.ray import ElasticRayExecutor, RayExecutor, RayHostDiscovery, ray_logger  # noqa: E402

SETTINGS = RayExecutor.create_settings(timeout_s=120)


@contextlib.contextmanager
def engine():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20)
        cluster.add_node(num_cpus=1, num_gpus=0, node_ip_address="127.0.0.2", object_store_memory=100 << 20)
        ray.init(cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@contextlib.contextmanager
def started(*start_args, **options):
    executor = RayExecutor(SETTINGS, **options)
    executor.start(*start_args)
    try:
        yield executor
    finally:
        executor.shutdown()
    assert_nothing_is_left()


def assert_nothing_is_left():
    wait_until(lambda: ray.available_resources().get("CPU") == 3 and not job_processes())
    wait_until(lambda: {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"})
    assert not shared_memory()


def reader_of(*names):
    return lambda: [os.environ.get(name) for name in names]


@inside
def test_two_ranks_train_as_one_process_and_a_failure_is_named(_):
    import regression

    def fail():
        import horovod.torch as hvd

        if hvd.rank() == 1:
            raise KeyError("no such shard")
        hvd.barrier()

    with started(num_workers=2) as executor:
        expected = pytest.approx(regression.alone(), abs=1e-6)
        assert executor.run(regression.together) == [(0, 2, expected), (1, 2, expected)]
        assert ray.get(executor.run_remote(regression.together)) == [(0, 2, expected), (1, 2, expected)]
        with pytest.raises(KeyError, match=r"(?s)rank 1 on \S+ raised KeyError.*in fail\n"):
            executor.run(fail)
        with pytest.raises(ValueError, match=r"call start\(\)"):
            executor.run(print)


@inside
def test_workers_keep_their_executable_and_see_their_hosts_gpus(_):
    class Tally:
        def __init__(self, start, by):
            self.total, self.by = start, by

        def add(self):
            self.total += self.by * (1 + int(os.environ["HOROVOD_RANK"]))
            return self.total

    with started(Tally, [10], {"by": 2}, {"COLOUR": 7}, num_workers=2, use_gpu=True) as executor:
        assert executor.execute(Tally.add) == [12, 14]
        assert executor.execute_single(Tally.add) == 14
        assert executor.run(lambda a, b: a + b, [1], {"b": 2}) == [3, 3]
        first, second = executor.run(reader_of("HOROVOD_LOCAL_RANK", "COLOUR", "CUDA_VISIBLE_DEVICES"))
        assert (first[:2], second[:2]) == (["0", "7"], ["1", "7"])
        assert first[2] == second[2] in ("0,1", "1,0")
        heard = []
        executor.run(lambda: ray_logger.log({"rank": os.environ["HOROVOD_RANK"]}), callbacks=[heard.append])
        assert sorted(each["rank"] for each in heard) == ["0", "1"]
        with pytest.raises(ZeroDivisionError):
            executor.run(lambda: ray_logger.log(0), callbacks=[lambda value: 1 / value])
        with pytest.raises(ZeroDivisionError, match=r"rank [01] on"):  # either can be first
            executor.run(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ray.get(executor.run_remote(lambda: 1 / 0))
        assert executor.execute(Tally.add) == [16, 18]  # those errors left no rank waiting
        with pytest.raises(RuntimeError, match=r"rank 1 on \S+ failed"):
            executor.run(lambda: os.environ["HOROVOD_RANK"] == "1" and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
@inside
def test_num_hosts_spreads_the_ranks(_):
    import regression

    with started(num_hosts=2, num_workers_per_host=1) as executor:
        assert executor.run(reader_of("HOROVOD_CROSS_RANK", "HOROVOD_LOCAL_SIZE")) == [["0", "1"], ["1", "1"]]
        assert executor.run(regression.together)[1] == (1, 2, pytest.approx(regression.alone(), abs=1e-6))


@inside
def test_the_current_placement_group_is_used_and_kept(_):
    @ray.remote(num_cpus=0)
    def trial():
        executor = RayExecutor(RayExecutor.create_settings(120, placement_group_timeout_s=1), num_workers=2)
        executor.start()
        groups = executor.run(lambda: ray.util.get_current_placement_group().id)
        executor.shutdown()
        return groups

    group = ray.util.placement_group([{"CPU": 2}])
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, -1, True)
    assert ray.get(trial.options(scheduling_strategy=strategy).remote()) == [group.id] * 2
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)
    assert_nothing_is_left()


@inside
def test_too_few_resources_are_reported(_):
    impatient = RayExecutor.create_settings(placement_group_timeout_s=0.5)
    with pytest.raises(TimeoutError, match=r"no room for 4 workers.*of 3 CPUs free.*on 2 nodes"):
        RayExecutor(impatient, num_workers=4).start()
    with pytest.raises(TimeoutError, match="no room for 2 hosts"):
        RayExecutor(impatient, num_hosts=2, num_workers_per_host=2).start()
    with pytest.raises(RuntimeError, match="too few workers"):
        ElasticRayExecutor(ElasticRayExecutor.create_settings(min_num_proc=4, elastic_timeout=1)).run(print)
    assert_nothing_is_left()


@inside
def test_an_elastic_job_gives_up_on_nodes_that_others_fill(_):
    others = ray.util.placement_group([{"CPU": 1}] * 3)
    assert others.wait(30)
    settings = ElasticRayExecutor.create_settings(elastic_timeout=1, timeout_s=1)
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(RuntimeError, match="too few workers"):
        ElasticRayExecutor(settings).run(print)
    assert "Ray found no room" in said.getvalue()
    ray.util.remove_placement_group(others)
    assert_nothing_is_left()


@inside
def test_a_failure_in_run_remote_frees_the_ranks_that_wait(_):
    def fail():
        import horovod.torch as hvd

        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("no such shard")
        hvd.barrier()

    with started(num_workers=2) as executor:
        waiting, failed = executor.run_remote(fail)
        with pytest.raises(KeyError, match="no such shard"):
            ray.get(failed)
        executor.start()
        with pytest.raises(HorovodInternalError, match="rank 1"):
            ray.get(waiting, timeout=60)
        assert executor.run(reader_of("HOROVOD_RANK")) == [["0"], ["1"]]


@inside
def test_discovery_counts_slots(_):
    assert sorted(RayHostDiscovery().find_available_hosts_and_slots().values()) == [1, 2]
    assert list(RayHostDiscovery(cpus_per_slot=2).find_available_hosts_and_slots().values()) == [1]
    assert list(RayHostDiscovery(use_gpu=True).find_available_hosts_and_slots().values()) == [2]


@inside
def test_an_elastic_job_survives_a_kill(_):
    import regression

    sizes = []
    with started(min_workers=2, max_workers=3) as executor:
        results = executor.run(regression.through_a_kill, [ray_logger.log], callbacks=[sizes.append])
        with pytest.raises(ValueError, match="outlast a call"):
            executor.run_remote(print)
    assert results == [pytest.approx(regression.alone(), abs=1e-6)] * 2
    assert (sizes[0], sizes[-1]) == (3, 2)


@inside
def test_an_elastic_workers_error_is_raised(_):
    settings = ElasticRayExecutor.create_settings(max_num_proc=1, timeout_s=120)
    executor = ElasticRayExecutor(settings, env_vars={"COLOUR": "teal"})
    executor.start()
    with pytest.raises(ValueError, match=r"(?s)rank 0 on \S+ raised ValueError.*teal.*Traceback"):
        executor.run(lambda: int(os.environ["COLOUR"]))
    assert_nothing_is_left()


@pytest.mark.slow
@inside
def test_the_example(_):
    with mock.patch.object(sys, "argv", ["ray_digits.py", "--epochs", "3"]):
        assert runpy.run_path(str(EXAMPLES / "ray_digits.py"), run_name="__main__")["accuracy"] > 0.7


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "exactly one of"),
        ({"num_workers": 2, "min_workers": 1}, "exactly one of"),
        ({"num_workers": 0}, "num_workers must be a whole number"),
        ({"num_workers": 1, "max_workers": 2}, "needs min_workers"),
        ({"min_workers": 3, "max_workers": 2}, "below the fewest"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "use_gpu=True"),
        ({"num_workers": 1, "cpus_per_worker": 0}, "above 0"),
        ({"num_workers": 1}, r"call ray.init\(\)"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        RayExecutor(SETTINGS, **options).start()
