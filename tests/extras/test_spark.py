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
