import os
import threading

import pytest

from horovod.runner._output.line_merger import LONGEST_HELD_LINE, LineMerger
from horovod.runner._output.writer import Writer


def merge(*writes):
    merger = LineMerger()
    return b"".join(merger.feed(*write) for write in writes) + merger.finish_all()


def test_lines_do_not_interleave():
    assert merge((b"A:", b"one "), (b"B:", b"two\n\nthr"), (b"A:", b"half\n")) == b"B:two\nB:\nA:one half\nB:thr\n"


@pytest.mark.parametrize("step", [1, 2, 3, 100])
def test_output_does_not_depend_on_how_the_stream_is_cut(step):
    data = b"\xff\xc3\xa9\r\n\r1%\r2%\n3%\r4%\r\nend"
    writes = [(b"A:", data[start : start + step]) for start in range(0, len(data), step)]
    assert merge(*writes) == b"A:\xff\xc3\xa9\r\nA:1%\rA:2%\nA:3%\rA:4%\r\nA:end\n"


def test_a_bar_is_shown_as_it_is_drawn():
    merger = LineMerger()
    assert merger.feed(b"A:", b"\r1%") == b"A:1%"
    assert merger.feed(b"A:", b"\r2%") == b"\rA:2%"


def test_bars_share_a_row_and_lines_go_below():
    merged = merge((b"A:", b"\r1%"), (b"B:", b"\r2%"), (b"C:", b"news\n"), (b"A:", b"\n"), (b"B:", b"\r3%\n"))
    assert merged == b"A:1%\rB:2%\nC:news\nA:1%\nB:3%\n"


def test_an_endless_line_is_not_held():
    merger = LineMerger()
    text = b"x" * (LONGEST_HELD_LINE + 1)
    assert merger.feed(b"A:", text) == b"A:" + text
    assert merger.feed(b"A:", b"y\n") == b"y\n"


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
def test_output_is_dropped_only_when_the_reader_stalls(stalls, blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, blocking)
    received = []
    with open(read_end, "rb") as pipe:
        reader = threading.Thread(target=lambda: received.append(pipe.read()))
        writer = Writer(write_end, limit=4096, timeout=0.05 if stalls else 60)
        if not stalls:
            reader.start()
        for _ in range(2000):
            writer.write(b"x" * 1000)
        writer.write(b"last word", droppable=False)
        if stalls:
            reader.start()
        assert writer.close() == 0
        os.close(write_end)
        reader.join()
    assert received[0].endswith(b"last word")
    assert (b"dropped" in received[0]) == stalls
    assert (received[0].count(b"x") == 2_000_000) != stalls


def test_closing_gives_up_on_a_stuck_reader():
    read_end, write_end = os.pipe()
    writer = Writer(write_end)
    writer.write(bytes(2 << 20))
    assert writer.close(timeout=0.1) > 0
    os.close(read_end)
    os.close(write_end)
