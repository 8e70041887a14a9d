"""horovod.spark on a real local Spark with two slots."""

import contextlib
import io
import os
import runpy
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from sealed import EXAMPLES, inside, job_processes, sealed, shared_memory  # noqa: F401

import horovod.spark
from horovod._control.rpc import Link
from horovod.spark.task import get_available_devices
from waiting import wait_until

pyspark = pytest.importorskip("pyspark")
pytestmark = pytest.mark.skipif(not (shutil.which("java") or "JAVA_HOME" in os.environ), reason="Spark needs Java")


@contextlib.contextmanager
def engine():
    with pyspark.SparkContext("local[2]", conf=pyspark.SparkConf().set("spark.ui.enabled", "false")) as context:
        yield context


def assert_nothing_is_left(context):
    wait_until(lambda: not context.statusTracker().getActiveJobsIds() and not job_processes())
    assert not shared_memory()


@inside
def test_two_ranks_train_as_one_process(context):
    import regression

    expected = pytest.approx(regression.alone(), abs=1e-6)
    assert horovod.spark.run(regression.together) == [(0, 2, expected), (1, 2, expected)]
    assert_nothing_is_left(context)


@inside
def test_arguments_variables_files_and_output_arrive_and_the_secret_is_on_no_command_line(context):
    def report(first, second):
        import shipped

        print("hello from", os.environ["HOROVOD_RANK"])
        is_exposed = any(os.environ["ROUNDEL_SECRET"] in line for line in job_processes())
        return first + second + shipped.VALUE, os.environ["COLOUR"], os.environ["HOROVOD_LOCAL_RANK"], is_exposed

    Path("elsewhere").mkdir()
    Path("elsewhere/shipped.py").write_text("VALUE = 4")
    context.addPyFile("elsewhere/shipped.py")
    output = io.StringIO()
    results = horovod.spark.run(report, (1,), {"second": 2}, num_proc=2, env={"COLOUR": "teal"}, stdout=output)
    assert results == [(7, "teal", "0", False), (7, "teal", "1", False)]
    assert "hello from 1" in output.getvalue()


@inside
def test_arguments_and_variables_never_cross_the_jobs_own_links(_):
    def lengths(storage_options):
        return len(storage_options["key"]), len(os.environ["TOKEN"])

    for run in (horovod.spark.run, horovod.spark.run_elastic):
        with mock.patch.object(Link, "send_frame", autospec=True, side_effect=Link.send_frame) as send_frame:
            assert run(lengths, [{"key": "hunter2"}], num_proc=1, env={"TOKEN": "swordfish"}) == [(7, 9)]
        sent = b"".join(call.args[1] for call in send_frame.call_args_list)
        assert b"HOROVOD_RANK" in sent and b"hunter2" not in sent and b"swordfish" not in sent


@inside
def test_a_failure_names_its_rank(context):
    def fail(how):
        if os.environ["HOROVOD_RANK"] == "0":
            time.sleep(600)
        if how == "raise":
            raise KeyError("no such shard")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(KeyError, match=r"(?s)rank 1 on \S+ raised KeyError.*in fail\n"):
        horovod.spark.run(fail, ["raise"])
    with pytest.raises(RuntimeError, match=r"rank 1 on \S+ was killed by SIGKILL"):
        horovod.spark.run(fail, ["die"])
    assert_nothing_is_left(context)


@inside
def test_cancelling_the_stage_ends_the_job(context):
    def linger():
        Path("started").touch()
        time.sleep(600)

    threading.Thread(target=lambda: (wait_until(Path("started").exists, 90), context.cancelAllJobs())).start()
    with pytest.raises(RuntimeError, match=r"(?s)Spark's tasks failed.*cancel|lost the agent"):
        horovod.spark.run(linger)
    assert_nothing_is_left(context)


@inside
def test_too_few_slots_are_reported(context):
    with pytest.raises(RuntimeError, match="num_proc is 3, and Spark can run only 2 tasks"):
        horovod.spark.run(print, num_proc=3)
    busy = threading.Thread(target=context.parallelize([0], 1).foreach, args=[lambda _: wait_until(Path("go").exists)])
    busy.start()
    wait_until(context.statusTracker().getActiveStageIds)
    with pytest.raises(RuntimeError, match="did not run all 2 tasks"):
        horovod.spark.run(print, start_timeout=1)
    Path("go").touch()
    busy.join()
    assert_nothing_is_left(context)


@pytest.mark.slow
@inside
def test_the_example(_):
    with mock.patch.object(sys, "argv", ["spark_digits.py", "--epochs", "3"]):
        assert runpy.run_path(str(EXAMPLES / "spark_digits.py"), run_name="__main__")["accuracy"] > 0.7


def test_a_context_is_needed():
    with pytest.raises(ValueError, match="needs a running SparkContext"):
        horovod.spark.run(print)


@inside
def test_each_rank_is_a_child_of_its_own_task(context):
    def ancestors():
        import psutil

        task = next(each for each in psutil.Process().parents() if "pyspark.daemon" in each.cmdline())
        return task.pid, os.environ["HOROVOD_LOCAL_RANK"]

    tasks, local_ranks = zip(*horovod.spark.run(ancestors), strict=True)
    assert len(set(tasks)) == 2 and local_ranks == ("0", "1")


def test_a_rank_finds_its_tasks_gpus_among_those_that_it_sees(monkeypatch):
    assert get_available_devices() == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setenv("ROUNDEL_TASK_GPUS", "7")
    assert get_available_devices() == ["2"]


@inside
def test_an_elastic_job_outlives_a_task_and_grows_back(context):
    def train():
        import psutil
        import torch

        import horovod.torch as hvd

        @hvd.elastic.run
        def count(state):
            while len(state.sizes) < 3:
                if state.sizes == [2] and hvd.rank() == 1:
                    next(each for each in psutil.Process().parents() if "pyspark.daemon" in each.cmdline()).kill()
                    time.sleep(600)
                size = int(hvd.allreduce(torch.ones(1), op=hvd.Sum))
                state.sizes += [size] * (state.sizes[-1:] != [size])
                state.commit()
                time.sleep(0.05)
            return hvd.rank(), state.sizes

        hvd.init()
        return count(hvd.elastic.TorchState(sizes=[]))

    assert horovod.spark.run_elastic(train, num_proc=2, min_num_proc=1) == [(0, [2, 1, 2]), (1, [2, 1, 2])]
    assert_nothing_is_left(context)


@inside
def test_an_elastic_job_ends_on_a_bug_and_when_it_is_cancelled(context):
    def linger():
        Path("lingering").touch()
        time.sleep(600)

    with pytest.raises(ZeroDivisionError):
        horovod.spark.run_elastic(lambda: 1 / 0, num_proc=1, max_num_proc=3)
    assert_nothing_is_left(context)
    threading.Thread(target=lambda: (wait_until(Path("lingering").exists, 90), context.cancelAllJobs())).start()
    with pytest.raises(RuntimeError, match=r"(?s)Spark's tasks failed.*cancel"):
        horovod.spark.run_elastic(linger)
    assert_nothing_is_left(context)
