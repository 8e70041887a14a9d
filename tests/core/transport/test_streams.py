"""The rules of [Note: Stream order], on CUDA streams. A busy stream turns a missing wait into a wrong number."""

import weakref

import pytest
import torch

from horovod._core.transport.cuda.streams import SideStreams, StreamOrder, WriterStreams

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
LENGTH = 1000


@pytest.fixture(autouse=True)
def new_stream():
    """The allocator keeps memory by stream, so on a new one a test knows which blocks are free."""
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        # CUDA loads a kernel at its first use, and that waits for the whole GPU.
        torch.full((LENGTH,), 0.0, device=GPU).add_(1).clone()
        yield
    torch.cuda.synchronize()


def keep_busy(milliseconds=500):
    torch.cuda._sleep(2_000_000 * milliseconds)  # clock cycles, at about 2 GHz


def filled(value):
    return torch.full((LENGTH,), float(value), device=GPU)


def values_of(tensor):
    return set(tensor.tolist())


def test_a_bucket_waits_for_every_stream_that_wrote_it_and_for_nothing_later():
    writers, towers, gradients = WriterStreams(GPU), [torch.cuda.Stream(), torch.cuda.Stream()], []
    for number, tower in enumerate(towers * 2):
        with torch.cuda.stream(tower):
            gradients.append(filled(0))
            keep_busy(20)
            gradients[-1].add_(number + 1)
            writers.add_current(None)
    order = StreamOrder(writers)
    with torch.cuda.stream(towers[0]):
        keep_busy(1500)
    with order.running(SideStreams()):
        assert [values_of(each) for each in gradients] == [{1}, {2}, {3}, {4}]
    assert not towers[0].query()


def test_only_collecting_makes_the_caller_wait():
    order = StreamOrder.after_current([GPU], [target := filled(0)])
    with order.running(SideStreams()):
        keep_busy()
        target.add_(1)
    torch.cuda.current_stream().synchronize()
    assert not order.has_finished()
    order.collect()
    assert values_of(target) == {1} and order.has_finished()


def test_the_caller_waits_for_an_operation_that_raised_halfway():
    order = StreamOrder.after_current([GPU], [target := filled(0)])
    with pytest.raises(KeyError), order.running(SideStreams()):
        keep_busy(100)
        target.add_(1)
        raise KeyError
    order.collect()
    assert values_of(target) == {1}


def test_a_gradient_that_is_dropped_in_flight_keeps_its_memory_only_until_it_is_collected():
    order = StreamOrder.after_current([GPU], [gradient := filled(0)])
    alive, address = weakref.ref(gradient), gradient.data_ptr()
    with order.running(SideStreams()):
        keep_busy(100)
        gradient.add_(1)
    del gradient
    assert alive() is not None
    order.collect()
    reuser = filled(7)  # After record_stream(), the allocator would not hand the memory out yet.
    assert alive() is None and reuser.data_ptr() == address and values_of(reuser) == {7}


@pytest.mark.parametrize("ending", ["collected on another stream", "never collected"])
def test_the_allocator_is_told_when_holding_a_tensor_is_not_enough(ending):
    order = StreamOrder.after_current([GPU], [gradient := filled(0)])
    with order.running(SideStreams()):
        keep_busy(100)
        gradient.add_(1)
    del gradient
    if ending != "never collected":
        with torch.cuda.stream(torch.cuda.Stream()):
            order.collect()
    del order
    reuser = filled(7)
    torch.cuda.synchronize()
    assert values_of(reuser) == {7}


def test_a_result_from_the_side_stream_keeps_its_memory_while_the_caller_reads_it():
    order, side_streams = StreamOrder.after_current([GPU]), SideStreams()
    with order.running(side_streams):
        result = filled(1)
    order.collect([result])
    keep_busy(100)
    copy = result.clone()
    del result
    with torch.cuda.stream(side_streams[GPU]):
        filled(7)
    assert values_of(copy) == {1}
