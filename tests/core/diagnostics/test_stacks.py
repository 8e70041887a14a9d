import gc
import sys
import threading

from horovod._core.diagnostics import stacks


def test_frames_in_roundel_and_in_the_standard_library_are_skipped():
    release = threading.Event()

    def wait_here():
        release.wait()

    thread = threading.Thread(target=wait_here)
    thread.start()
    try:
        while "wait_here" not in [code.co_name for code, _ in stacks.stacks_of([thread.ident])[thread.ident][1:]]:
            pass
        (stack,) = stacks.stacks_of([thread.ident]).values()
    finally:
        release.set()
        thread.join()
    assert stacks.locate(stack).endswith(f"test_stacks.py:{wait_here.__code__.co_firstlineno + 1}")
    assert stacks.user_line().endswith(f"test_stacks.py:{sys._getframe().f_lineno}")


def test_no_collection_starts_while_frames_are_read_and_the_threshold_comes_back():
    callers, threshold = [], gc.get_threshold()

    def note_caller(*_):
        callers.append(sys._getframe(1).f_code.co_name)

    def from_deep_stack(depth):
        return from_deep_stack(depth - 1) if depth else stacks.stacks_of([threading.get_ident()])

    gc.callbacks.append(note_caller)
    gc.set_threshold(1)
    try:
        (stack,) = from_deep_stack(50).values()
        assert gc.get_threshold()[0] == 1
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(note_caller)
    assert len(stack) > 50
    assert sys.version_info >= (3, 12) or "_copy_stack" not in callers
