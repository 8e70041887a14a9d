"""The rules of stream order, on simulated streams."""

import weakref
from unittest import mock

import pytest
import torch

from horovod import _torch_private
from horovod._core.transport.cuda import streams
from horovod._core.transport.cuda.streams import SideStreams, StreamOrder, WriterStreams
from simulated_cuda import CPU, Cuda, Stream


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(streams, "cuda", simulated := Cuda())
    monkeypatch.setattr(_torch_private, "current_stream_handle", lambda _: id(simulated.current))
    return simulated


@pytest.fixture
def recorded():
    """The streams that record_stream() was called with."""
    calls = []
    with mock.patch.object(torch.Tensor, "record_stream", lambda _, stream: calls.append(stream)):
        yield calls


def run(order, cuda):
    with order.running(SideStreams()):
        cuda.current.launch("reduce")
        return cuda.current


def test_a_bucket_waits_for_every_stream_that_wrote_it_and_for_nothing_later(cuda):
    writers, towers = WriterStreams(CPU), [Stream(), Stream()]
    for number, tower in enumerate(towers * 2):
        with cuda.stream(tower):
            tower.launch(f"gradient {number}")
            writers.add_current()
    order = StreamOrder(writers)
    towers[0].launch("the rest of the pass")
    assert run(order, cuda).after == {"gradient 0", "gradient 1", "gradient 2", "gradient 3", "reduce"}


def test_only_collecting_makes_the_caller_wait(cuda):
    order = StreamOrder.after_current([CPU])
    run(order, cuda)
    assert "reduce" not in cuda.current.after
    order.collect()
    assert "reduce" in cuda.current.after


def test_the_caller_waits_for_an_operation_that_raised_halfway(cuda):
    order = StreamOrder.after_current([CPU])
    with pytest.raises(KeyError), order.running(SideStreams()):
        cuda.current.launch("first half")
        raise KeyError
    order.collect()
    assert "first half" in cuda.current.after


def test_a_gradient_that_is_dropped_in_flight_keeps_its_memory_until_it_is_collected(cuda, recorded):
    gradient = torch.ones(1)
    order, alive = StreamOrder.after_current([CPU], [gradient]), weakref.ref(gradient)
    del gradient
    run(order, cuda)
    assert alive() is not None
    order.collect()
    assert alive() is None and recorded == []


@pytest.mark.parametrize("ending", ["collected on another stream", "never collected"])
def test_the_allocator_is_told_when_holding_a_tensor_is_not_enough(cuda, recorded, ending):
    order = StreamOrder.after_current([CPU], [torch.ones(1)])
    side = run(order, cuda)
    if ending != "never collected":
        with cuda.stream(Stream()):
            order.collect()
    del order
    assert recorded == [side]


def test_a_result_from_the_side_stream_is_recorded_on_the_callers(cuda, recorded):
    order = StreamOrder.after_current([CPU], [target := torch.ones(1)])
    run(order, cuda)
    order.collect([target, torch.ones(1)])
    assert recorded == [cuda.current]
