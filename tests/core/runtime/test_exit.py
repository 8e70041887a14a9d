"""A sound job exits with code 0, whatever its threads are doing and whatever its tracebacks hold."""

from ranks import run_script


def test_the_watchdog_holds_no_tensor_and_no_thread_is_left_at_exit(tmp_path):
    body = """
        import atexit, gc, threading
        from horovod._control import background

        is_freeing = threading.Event()

        class SlowToFree(bytearray):
            def __del__(self):
                is_freeing.set()
                time.sleep(0.3)

        def allreduce():
            time.sleep(1.5 * hvd.rank())  # Rank 0's watchdog sees the operation.
            hvd.allreduce_(torch.frombuffer(SlowToFree(2**16), dtype=torch.float32))

        def join_and_list():
            background._join_threads()
            print("threads:", [thread.name for thread in threading.enumerate()])

        atexit.unregister(background._join_threads)
        atexit.register(join_and_list)
        atexit.register(hvd.shutdown)
        hvd.init()
        allreduce()
        assert is_freeing.is_set()
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and output.count("threads: ['MainThread']") == 2, output


def test_a_thread_that_is_freeing_a_tensor_at_exit_is_waited_for(tmp_path):
    body = """
        import threading
        from horovod._core.diagnostics import sampler

        is_freeing = threading.Event()

        class SlowToFree(bytearray):
            def __del__(self):
                is_freeing.set()
                for _ in range(500):
                    time.sleep(0.001)

        hvd.init()
        hvd.barrier()
        garbage = [torch.frombuffer(SlowToFree(8), dtype=torch.uint8)]
        sampler.StatusSampler.sample = lambda *_: garbage.clear()  # as a garbage collection on that thread may
        is_freeing.wait()
    """
    assert run_script(tmp_path, body) == (0, "")


def test_an_error_does_not_end_the_watchdog(tmp_path):
    body = """
        from horovod._core.diagnostics import sampler
        from horovod.common.exceptions import DeadlockError

        sampler.StatusSampler.sample = lambda *_: 1 / 0
        hvd.init()
        try:
            hvd.allreduce(torch.ones(1), name=f"of rank {hvd.rank()}")
        except DeadlockError:
            print("named the deadlock")
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and output.count("named the deadlock") == output.count("ZeroDivisionError") == 2, output


def test_a_traceback_can_show_its_views_of_a_closed_shared_memory(tmp_path):
    body = """
        import traceback

        class Interrupted(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function is torch.add:
                    raise TimeoutError
                return function(*args, **(kwargs or {}))

        hvd.init()
        try:
            with Interrupted():
                hvd.allreduce(torch.ones(2**14), op=hvd.Sum)
        except (TimeoutError, RuntimeError) as error:
            hvd.shutdown()
            print("".join(traceback.TracebackException.from_exception(error, capture_locals=True).format()))
    """
    code, output = run_script(tmp_path, body)
    assert code == 0 and "in combine" in output and "tensor([1., 1." in output, output
