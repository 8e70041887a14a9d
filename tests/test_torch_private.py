"""What Roundel assumes about each private PyTorch name."""

import datetime
import pickle
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import horovod
from horovod import _torch_private as private
from horovod.torch._backend.process_group import IS_SUPPORTED


def test_no_other_module_uses_a_private_name():
    sources = [path for path in Path(horovod.__file__).parent.rglob("*.py") if path.name != "_torch_private.py"]
    pattern = re.compile(r"(?<![.\w])(torch|dist)(\.\w+)*\._[a-zA-Z]")
    assert [path.name for path in sources if pattern.search(path.read_text())] == []


def test_copy_each_takes_any_layout():
    targets = [torch.zeros(3, 2).T, torch.zeros(())]
    private.copy_each(targets, [torch.arange(6.0).view(2, 3), torch.ones(())])
    assert targets[0].tolist() == [[0, 1, 2], [3, 4, 5]] and targets[1] == 1


def test_a_matcher_sees_everything_but_values():
    first = torch.ones(2, 2)
    matches, reference = private.matcher_of([first, torch.ones(3)]), weakref.ref(first)
    del first
    assert matches(torch.zeros(2, 2), torch.zeros(3)) and reference() is None
    square = torch.ones(2, 2)
    unlike = [square.T, square.double(), square.to_sparse(), square.to("meta"), square.clone().requires_grad_()]
    for other in [*unlike, None, torch.ones(4), torch.ones(2, 3), square._neg_view(), torch._efficientzerotensor(2, 2)]:
        assert not matches(other, torch.ones(3))


def test_the_norms_of_a_list():
    halves = [torch.full((4,), 40000.0, dtype=torch.float16), torch.ones(9, dtype=torch.float16)]
    assert [each.item() for each in private.norms_of(halves, torch.float32)] == [80000, 3]


def test_the_flat_collectives_of_a_back_end():
    group = private.gloo_group(dist.HashStore(), 0, 1, "127.0.0.1", datetime.timedelta(seconds=5))
    (allgather, options), results = private.flat_allgather(group), torch.zeros(2, 3)
    allgather(results[0], torch.ones(3), options).wait()
    private.flat_reducescatter(group)(results[1], torch.ones(3), dist.ReduceScatterOptions()).wait()
    assert results.eq(1).all()


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of PyTorch")
def test_the_cuda_build_has_the_names_for_streams_and_nccl():
    assert private.abort_of(dist.ProcessGroupNCCL) and private.flat_reducescatter(dist.ProcessGroupNCCL)
    assert private.flat_allgather(dist.ProcessGroupNCCL) and callable(torch._C._cuda_getCurrentRawStream)


def test_a_view_counts_as_a_use():
    tensor = torch.ones(2)
    counts = [private.use_count_of(tensor), (view := tensor[:1]) is not None and private.use_count_of(tensor)]
    assert counts == [1, 2] and view.item() == 1


def test_only_a_plain_backward_accumulates_everywhere():
    weight, seen = torch.ones(1, requires_grad=True), []
    (hidden := weight * 2).register_hook(lambda _: seen.append(private.is_accumulating_everywhere()))
    hidden.backward(retain_graph=True)
    torch.autograd.grad(hidden, weight)
    assert seen == [True, False]


def test_a_lazy_parameter_takes_a_hook_without_its_overrides():
    layer, seen = torch.nn.LazyLinear(1), []
    with private.without_subclass_overrides():
        layer.weight.register_post_accumulate_grad_hook(seen.append)
    layer(torch.ones(2)).backward()
    assert len(seen) == 1


def test_a_swapped_tensor_takes_new_hooks_once_it_has_forgotten_the_old():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("old"))
    torch.utils.swap_tensors(weight, torch.ones(1, requires_grad=True))
    private.forget_hooks(weight)
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("new"))
    weight.sum().backward()
    assert seen == ["new"]


def test_the_function_in_which_backward_waits():
    weight, callers = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: callers.append(sys._getframe(1).f_code.co_name))
    weight.sum().backward()
    assert callers == [private.BACKWARD_FUNCTION]


def test_compiled_autograd_is_recognized():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_post_accumulate_grad_hook(
        torch.compiler.disable(lambda _: seen.append(private.is_in_compiled_autograd()))
    )
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: (weight * 2).sum().backward(), backend="eager")()
    weight.sum().backward()
    assert seen == [True, False]


def test_distributed_checkpoint_is_recognized_as_a_caller():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer, found = torch.optim.Adam((model := torch.nn.Linear(1, 1)).parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: found.append(private.checkpoint_state_initializer()))
    optimizer.state_dict()
    get_optimizer_state_dict(model, optimizer)
    found[1](fresh := torch.optim.Adam(model.parameters()))
    assert found[0] is None and fresh.state


def test_a_post_hook_can_be_moved_first():
    optimizer, calls = torch.optim.SGD([torch.ones(1)], 1.0), []
    optimizer.register_step_post_hook(lambda *_: calls.append("earlier"))
    private.run_post_hook_first(optimizer, optimizer.register_step_post_hook(lambda *_: calls.append("moved")))
    optimizer.step()
    assert calls == ["moved", "earlier"]


def test_version_counts_edits():
    tensor = torch.ones(1)
    before = private.version_of(tensor)
    tensor.detach().mul_(2)
    assert private.version_of(tensor) > before


def test_callbacks_tell_a_nested_pass_from_the_outer_one():
    weight, tasks, nested = torch.ones(1, requires_grad=True), [], []

    def accumulated(_):
        tasks.append(private.current_graph_task())
        private.after_backward(lambda: nested.append(private.current_autograd_node() is not None))

    weight.register_post_accumulate_grad_hook(accumulated)
    checkpoint(lambda rows: rows * weight, weight * 2, use_reentrant=True).backward()
    assert nested == [True, False] and len(set(tasks)) == 2 and private.current_graph_task() == -1


def test_a_pass_that_raises_drops_its_callbacks():
    weight, queued = torch.ones(1, requires_grad=True), []

    def fail(_):
        private.after_backward(callback := lambda: None)
        queued.append(weakref.ref(callback))
        del callback
        assert queued[0]() is not None
        raise KeyError

    weight.register_post_accumulate_grad_hook(fail)
    with pytest.raises(KeyError) as held:
        (weight * 2).backward()
    assert held.traceback and queued[0]() is None


def test_an_optimizer_marks_its_hooked_step():
    assert getattr(type(torch.optim.SGD([torch.ones(1)], 1.0)).step, private.STEP_IS_HOOKED)


def test_a_gloo_group_on_a_chosen_address():
    group = private.gloo_group(dist.HashStore(), 0, 1, "127.0.0.1", datetime.timedelta(seconds=5))
    assert (group.rank(), group.size()) == (0, 1)


def test_uncoalesced_values_are_the_tensors_own():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (1,), check_invariants=True)
    private.uncoalesced_values(sparse.data).mul_(2)
    assert sparse.to_dense().item() == 6 and private.version_of(sparse) == 0


def test_map_leaves_keeps_the_containers():
    assert private.map_leaves(str, (1, {"a": [2]})) == ("1", {"a": ["2"]})
    assert private.map_leaves(max, {"a": [1, 4]}, {"a": [2, 3]}) == {"a": [2, 4]}


def test_check_and_multiply():
    values, flag = torch.tensor([2.0**-10], dtype=torch.float16), torch.zeros(1)
    private.check_and_multiply([values], flag, torch.tensor([2.0**16]))
    assert (values.item(), flag.item()) == (64, 0)
    private.check_and_multiply([values * torch.inf], flag, torch.ones(1))
    assert flag.item() == 1


def test_the_base_of_every_batch_norm():
    assert issubclass(torch.nn.BatchNorm2d, private.BatchNorm) and issubclass(torch.nn.SyncBatchNorm, private.BatchNorm)
    assert not issubclass(torch.nn.InstanceNorm2d, private.BatchNorm)


def test_a_batch_norm_lets_its_subclass_check_the_input():
    seen = []
    kind = type("Checked", (private.BatchNorm,), {private.BATCH_NORM_CHECK: lambda _, rows: seen.append(rows.shape)})
    kind(3)(torch.ones(2, 3))
    assert seen == [(2, 3)]


def test_is_profiling():
    with torch.profiler.profile():
        assert private.is_profiling()
    assert not private.is_profiling()


def test_foreach_operations_take_mixed_and_empty_lists():
    tensors = [torch.ones(2, 3).T, torch.ones((), dtype=torch.float16), torch.ones(0), torch.ones(1)]
    assert [len(group) for (group,) in private.grouped_for_foreach(tensors)] == [3, 1]
    copies = private.foreach_clone(tensors)
    private.foreach_multiply(copies, 5)
    private.foreach_add(copies, tensors, alpha=-1)
    private.foreach_copy(tensors, copies)
    assert [each.sum().item() for each in tensors] == [24, 4, 0, 4] and copies[0].stride() == (1, 3)
    assert private.foreach_clone([]) == [] == private.foreach_non_finite([torch.ones(0)])


def test_foreach_clone_converts_dense_and_sparse_tensors():
    copies = private.foreach_clone([torch.eye(2), torch.eye(2).to_sparse()], [torch.float16, torch.float64])
    assert [(each.dtype, each.is_sparse) for each in copies] == [(torch.float16, False), (torch.float64, True)]
    assert all(each.to_dense().tolist() == [[1, 0], [0, 1]] for each in copies)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_foreach_non_finite(dtype):
    for value, expected in (torch.finfo(dtype).max, False), (-torch.inf, True), (torch.nan, True):
        tensors = [torch.ones(2, dtype=dtype), torch.tensor([1, value, value, 1], dtype=dtype)]
        assert private.foreach_non_finite(tensors) == [expected]


needs_the_back_end = pytest.mark.skipif(not IS_SUPPORTED, reason="needs a later PyTorch")


class Done(private.WorkAliases, dist.Work):
    def wait(self, timeout=None):
        return True

    def source_rank(self):
        return 1


class Recording(private.BackendAliases):
    """A back end that only lists the calls that reach it."""

    def getBackendName(self):
        return "recording"

    def shutdown(self):
        calls.append("shutdown")

    def broadcast(self, tensors, opts):
        calls.append(("broadcast", opts.asyncOp))
        return Done()

    def all_gather_single(self, *_):
        calls.append("all_gather_single")
        return Done()

    def reduce_scatter_single(self, *_):
        calls.append("reduce_scatter_single")
        return Done()

    def start_coalescing(self, *_):
        calls.append("start_coalescing")

    def end_coalescing(self, *_):
        calls.append("end_coalescing")
        return Done()

    def send(self, *_):
        calls.append(private.is_in_blocking_send_or_recv())
        return Done()

    recv = recv_anysource = send


class RecordingGroup(Recording, private.PythonProcessGroup):
    def __init__(self, store, rank, size, timeout):
        private.PythonProcessGroup.__init__(self, rank, size)
        self.backend = private.add_python_backend(self, Recording, ["cpu"])


calls = []


@pytest.fixture
def group(monkeypatch):
    """Rank 0 of a default group of two ranks, which sends nothing."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # init_process_group() replaces it.
    dist.Backend.register_backend("recording", RecordingGroup, devices=["cpu"])
    dist.init_process_group("recording", store=dist.HashStore(), rank=0, world_size=2)
    yield dist.group.WORLD
    calls.clear()
    dist.destroy_process_group()
    assert calls.pop() == "shutdown"


def test_the_kind_and_the_factor_of_a_premultiplied_sum():
    for factor in (0.5, torch.tensor([0.5])):
        op = dist._make_nccl_premul_sum(factor)
        assert (int(op.op), private.factor_of(op)) == (private.PREMUL_SUM, 0.5)


def test_the_result_of_a_functional_collective_is_unwrapped():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    tensor = torch.ones(2)
    for each in (tensor, AsyncCollectiveTensor(tensor)):
        found = private.unwrap_collective_result(each)
        assert type(found) is torch.Tensor and found.data_ptr() == tensor.data_ptr()


@needs_the_back_end
def test_a_python_group_has_a_name_devices_and_a_back_end_without_optional_features(group):
    backend = group._get_backend(torch.device("cpu"))
    assert backend is (group.backend if private.HAS_PYTHON_BACKENDS else group)
    assert not backend.supports_splitting and not backend.supports_coalescing
    assert group._device_types == [torch.device("cpu")]
    assert dist.distributed_c10d._resolve_process_group(group.group_name) is group


@needs_the_back_end
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorch_calls_a_group_by_the_aliases(group):
    dist.all_gather_into_tensor(torch.ones(2), torch.ones(1))
    dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2))
    with dist._coalescing_manager(device=torch.device("cpu")):
        pass
    assert calls == ["all_gather_single", "reduce_scatter_single", "start_coalescing", "end_coalescing"]


@needs_the_back_end
def test_blocking_calls_are_told_from_asynchronous_ones(group):
    for call in (dist.send, dist.isend, dist.recv, dist.irecv):
        call(torch.ones(1), 1)
    for is_async in (False, True):
        dist.broadcast(torch.ones(1), 0, async_op=is_async)
    assert calls == [True, False, True, False, ("broadcast", False), ("broadcast", True)]


@needs_the_back_end
def test_a_work_names_its_source(group):
    assert dist.recv(torch.ones(1)) == 1


@needs_the_back_end
def test_a_work_lives_for_as_long_as_cpp_holds_it(group):
    group.allreduce = lambda *_: works.add(work := Done()) or work
    works = weakref.WeakSet()
    result = torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", group.group_name)
    assert len(works) == 1
    torch.ops._c10d_functional.wait_tensor(result)
    assert not works


@needs_the_back_end
def test_a_creator_learns_the_names_of_all_back_ends(monkeypatch):
    def create(*arguments):
        requests.append(private.group_request())
        return RecordingGroup(*arguments)

    requests = []
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.Backend.register_backend("asking", create, devices=["cuda"])
    dist.init_process_group("cpu:gloo,cuda:asking", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    ((names, plain_group, split_from),) = requests
    assert names == {"cpu": "gloo", "cuda": "asking"} and split_from is None
    assert list(private.backends_of(plain_group)) == ["cpu"]


@needs_the_back_end
def test_a_plain_group_is_put_together_from_back_ends(group):
    plain = dist.ProcessGroup(dist.HashStore(), 0, 1)
    backend = private.gloo_group(dist.HashStore(), 0, 1, "127.0.0.1", datetime.timedelta(seconds=5))
    private.add_backend(plain, "cpu", backend)
    private.copy_names(group, plain)
    assert private.backends_of(plain) == {"cpu": backend} and plain.name() == "gloo"
    assert (plain.group_name, plain.group_desc) == (group.group_name, group.group_desc)
    assert private.process_groups() == [group]
    assert all(hasattr(plain, name) for name in (private.FLAT_ALLGATHER, private.FLAT_REDUCESCATTER))


@needs_the_back_end
def test_coalescing_reaches_a_group(group):
    private.start_coalescing(group, torch.device("cpu"))
    assert private.end_coalescing(group, torch.device("cpu")).wait()
    assert calls == ["start_coalescing", "end_coalescing"]


@needs_the_back_end
def test_the_color_of_a_split_depends_on_its_ranks():
    assert private.split_color_of((0, 1)) == private.split_color_of([0, 1]) != private.split_color_of([0, 2])


def test_the_function_that_unpickles_a_storage():
    loader, _ = torch.ones(1).untyped_storage().__reduce__()
    assert (loader.__module__, loader.__name__) == private.STORAGE_LOADER
    assert loader.__name__.encode() in pickle.dumps(torch.ones(1))


@pytest.mark.gpu
def test_the_private_names_for_a_gpu():
    torch.ones(1, device="cuda:0")
    assert private.has_cuda_context(0) and not private.is_stream_capturing()
    (event := private.CudaEvent()).record(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert event.query()
    assert private.current_stream_data(0)[0] == torch.cuda.current_stream(0).stream_id
    assert private.current_stream_handle(0) == torch.cuda.current_stream(0).cuda_stream
    private.set_timeout_in(options := dist.ProcessGroupNCCL.Options(), datetime.timedelta(seconds=7))
    assert dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options).options._timeout.total_seconds() == 7


@pytest.mark.skipif(not IS_SUPPORTED, reason="only the back end needs it")
def test_never_trace_keeps_the_compiler_out_of_a_method_and_its_callees():
    def callee(tensor):
        return tensor + torch.compiler.is_compiling()

    class Traced:
        def method(self, tensor):
            return callee(tensor)

    class Untraced:
        def method(self, tensor):
            return callee(tensor)

    @torch.compiler.disable(recursive=False)  # It stands for C++ code, whose frames the compiler does not see.
    def call(method, tensor):
        return method(tensor)

    private.never_trace(Untraced)
    run = torch.compile(lambda method, tensor: call(method, tensor), backend="eager")
    assert [run(kind().method, torch.zeros(())).item() for kind in (Traced, Untraced)] == [1, 0]


def test_gradient_hooks_can_be_listed_and_replaced():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: None)
    weight.register_post_accumulate_grad_hook(lambda _: None)
    for hooks, is_after in private.gradient_hooks_of(weight):
        (key,) = hooks
        hooks[key] = lambda tensor, is_after=is_after: seen.append((is_after, tensor is weight))
    weight.sum().backward()
    assert seen == [(False, False), (True, True)]


def test_each_clipping_function_shows_its_gradients(monkeypatch):
    module = torch.nn.utils.clip_grad
    monkeypatch.setattr(module, "_group_tensors_by_device_and_dtype", module._group_tensors_by_device_and_dtype)
    weight, seen = torch.ones(1, requires_grad=True), []
    private.before_clipping(lambda gradients: seen.append(gradients[0].item()))
    for clip in torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_:
        weight.grad = torch.tensor([4.0])
        seen.clear()
        clip([weight], 1.0)
        assert seen[-1] == 4 and weight.grad < 2


def test_leaves_and_aliases():
    tensor = torch.ones(2)
    assert private.leaves_of(([1, {"key": 2}], None)) == [1, 2, None]
    assert private.is_alias_of(tensor, tensor.data[1:]) and not private.is_alias_of(tensor, tensor.clone())


def test_a_checkpoint_call_is_seen_before_it_runs(monkeypatch, tmp_path):
    from torch.distributed.checkpoint import async_save, logger, save

    def refuse(name, options):
        raise LookupError(name, options["checkpoint_id"])

    monkeypatch.setattr(logger, "_get_msg_dict", logger._get_msg_dict)  # This puts it back afterwards.
    private.before_checkpoint_calls(refuse)
    for function in (save, async_save):
        with pytest.raises(LookupError) as refusal:
            function({"weight": torch.ones(1)}, checkpoint_id=tmp_path)
        assert refusal.value.args == (function.__name__, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_a_scheduler_that_was_given_an_epoch_is_recognized():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    optimizer.step()
    scheduler.step()
    assert private.is_stepped_once_per_epoch(scheduler)
    scheduler.step(5)
    assert not private.is_stepped_once_per_epoch(scheduler)


def test_buffers_outside_the_state_dict_are_found_at_any_depth():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    model.register_buffer("empty", None, persistent=False)
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert private.buffers_outside_state_dict(model) == {"empty": None, "0.cache": model[0].cache}


def test_the_hooks_name_their_operations():
    has_hooks = hasattr(dist.ProcessGroup, "register_pre_hook")
    assert ({"ALLREDUCE", "BARRIER", "SEND", "RECV"} <= private.hooked_operations().keys()) == has_hooks


def test_every_loader_has_the_timed_kind_of_iterator():
    assert type(iter(torch.utils.data.DataLoader([1]))).__next__ is private.LoaderIterator.__next__


@pytest.mark.skipif(not IS_SUPPORTED, reason="needs FSDP2")
def test_what_watching_reads_of_groups_ddp_and_fsdp2(monkeypatch):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.fsdp import fully_shard

    record = sys.modules[private.FSDP_PARAMETERS].FSDPParam
    monkeypatch.setattr(record, "init_unsharded_param", record.init_unsharded_param)  # This puts it back afterwards.
    for name in (
        "rendezvous",
        "_register_process_group",
        "_unregister_process_group",
        "_unregister_all_process_groups",
    ):
        monkeypatch.setattr(dist.distributed_c10d, name, getattr(dist.distributed_c10d, name))
    seen, gathered = [], []
    private.on_group_changes(lambda *meeting: seen.append(meeting), lambda _, first: seen.append(first), seen.append)
    private.after_fsdp_gathers(gathered.append)
    dist.init_process_group("gloo", "tcp://127.0.0.1:0", rank=0, world_size=1)
    try:
        dist.destroy_process_group(dist.new_group([0]))
        assert isinstance(private.store_of(dist.group.WORLD), dist.Store)
        dist.all_reduce(torch.ones(3))
        if torch.__version__ >= "2.14":
            assert re.fullmatch(r"gloo:all_reduce .* \[\[3\]\]: \w+", private.flight_recorder_calls(1)[0])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, allreduce_hook)
        assert private.comm_hooks_of(model) == [(allreduce_hook, None)] and not private.has_used_join(model)
        reducer, _ = model.reducer, model(torch.ones(1))  # The pass is never finished.
        private.detach_reducer(model)
        private.rebuild_reducer(model, lambda _: dist.group.WORLD)
        model(torch.ones(1)).backward()
        assert model.reducer is not reducer and private.comm_hooks_of(model) == [(allreduce_hook, dist.group.WORLD)]
        model.join()
        assert private.has_used_join(model)
        model = fully_shard(torch.nn.Linear(1, 1, bias=False), mesh=dist.init_device_mesh("cpu", (1,)))
        shard = model.weight
        model(torch.ones(1))
        name, sharded, whole, mesh, replicated_in = private.parts_of_fsdp_parameter(gathered[0])
        assert (name, mesh.size(), replicated_in) == ("weight", 1, None) and sharded is shard and whole.requires_grad
        for is_synced in False, True:
            model.set_requires_gradient_sync(is_synced)
            model(torch.ones(1)).backward()
            assert private.fsdp_keeps_gradients(model) != is_synced
    finally:
        dist.destroy_process_group()
    assert seen == [("tcp://127.0.0.1:0", 0, 1), True, False, "1", None]
