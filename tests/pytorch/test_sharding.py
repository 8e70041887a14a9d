"""Sharded optimizer state changes no bit of the weights."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import batches, fit, mlp
from torch import nn, optim

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from horovod.torch import amp
from horovod.torch._sharding import blocks, shards_of
from horovod.torch._sharding.assignment import ParameterInfo, assign
from horovod.torch._sharding.commits import partners
from ranks import GLOO2, HOSTS3, SHM2, SHM3, on_ranks

KINDS = [name for name, each in vars(optim).items() if optim.Optimizer in getattr(each, "__mro__", ())[1:]]


def assert_same_bits(train, shard_state=True):
    """`train(wrap)` returns what to compare. `wrap` is DistributedOptimizer, with or without sharding."""
    results = []
    for choice in (False, shard_state):

        def wrap(optimizer, model, choice=choice, **options):
            return hvd.DistributedOptimizer(optimizer, model.named_parameters(), shard_state=choice, **options)

        torch.manual_seed(0)
        results.append(train(wrap))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def rows(step):
    return batches([hvd.rank()])(step)


def lopsided():
    """Its middle layer is most of the model, and has an odd row length."""
    return mlp(4, 301, 400, 3)


def state_bytes(optimizer):
    return sum(getattr(value, "nbytes", 0) for state in optimizer.state.values() for value in state.values())


def consolidated(optimizer):
    optimizer.consolidate_state_dict()
    return hvd.broadcast_object(optimizer.state_dict()["state"] if hvd.rank() == 0 else None)


@on_ranks(SHM3, GLOO2)
@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"LBFGS", "SparseAdam"}))
def test_every_optimizer_gives_the_same_weights_and_state(kind):
    def train(wrap):
        model = lopsided()
        optimizer = wrap(getattr(optim, kind)([each for each in model.parameters() if each.ndim == 2]), model)
        if kind != "Muon":
            optimizer.add_param_group({"params": [each for each in model.parameters() if each.ndim == 1], "lr": 0.02})
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in range(3):
            optimizer.zero_grad()
            model(rows(step)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters() if kind != "Muon" else model[0].weight, 0.01)
            optimizer.step()
            scheduler.step()
        return model.state_dict(), consolidated(optimizer)

    assert_same_bits(train)


@on_ranks(SHM2, HOSTS3)
@pytest.mark.parametrize("variant", ["fused", "foreach", "bf16", "powersgd", "accumulate", "closure", "added", "hooks"])
def test_variants_of_the_loop(variant):
    def train(wrap):
        model, seen = lopsided(), []
        first = model[:3] if variant == "added" else model
        plain = optim.AdamW(
            first.parameters(), 0.01, fused=variant == "fused" or None, foreach=variant == "foreach" or None
        )
        options = {
            "bf16": {"compression": hvd.Compression.bf16},
            "powersgd": {"compression": hvd.Compression.powersgd()},
            "accumulate": {"backward_passes_per_step": 2},
        }
        optimizer = wrap(plain, model, **options.get(variant, {}))
        if variant == "hooks":
            optimizer.register_step_pre_hook(lambda each, *_: seen.append(len(each.param_groups[0]["params"])))
            optimizer.register_step_post_hook(
                lambda *_: seen.append([each.sum().item() for each in model.parameters()])
            )
        for step in range(4):

            def closure(step=step):
                optimizer.zero_grad()
                for turn in range(1 + (variant == "accumulate" and step % 2)):
                    (loss := model(rows(step + 9 * turn)).square().mean()).backward()
                return loss

            if variant == "added" and step == 2:
                optimizer.add_param_group({"params": model[3:].parameters()})
            if variant == "closure":
                seen.append(optimizer.step(closure).item())
            else:
                closure()
                optimizer.step()
        return model.state_dict(), seen

    assert_same_bits(train)


@on_ranks(SHM2)
@pytest.mark.parametrize("kind", [*blocks._KINDS, optim.SGD], ids=lambda kind: kind.__name__)
def test_large_tensors_are_stepped_in_blocks_and_swapped(kind):
    """One weight is split between the ranks, one is in bfloat16, and one is contiguous on one rank only."""
    forms = [(1501, 701, torch.float32), (523, 521, torch.bfloat16), (301, 299, torch.float32), (3, 5, torch.float64)]
    threads, used_blocks = torch.get_num_threads(), []

    def train(wrap):
        weights = [torch.randn(height, width, dtype=dtype) for height, width, dtype in forms]
        weights[2] = weights[2].T.contiguous().T if hvd.rank() else weights[2]
        model = nn.ParameterList(weights)
        optimizer = wrap(kind(model.parameters(), 0.01), model)
        for step in range(3):
            optimizer.zero_grad()
            sum((each * torch.randn(each.shape)).sum() for each in model).mul(step + hvd.rank() + 1).backward()
            with torch.autograd.profiler.profile(record_shapes=True) as profile:
                optimizer.step()
        used_blocks.append(any([blocks._BLOCK] in event.input_shapes for event in profile.function_events))
        assert optimizer.state.keys() <= set(model)
        return model.state_dict(), consolidated(optimizer)

    torch.set_num_threads(1)
    try:
        assert_same_bits(train)
    finally:
        torch.set_num_threads(threads)
    assert used_blocks == [False, kind is not optim.SGD]


@on_ranks(SHM3)
@pytest.mark.parametrize("kind", ["SparseAdam", "Adagrad", "Adam"])
def test_one_huge_embedding_is_shared_out_evenly(kind):
    sizes = []

    def train(wrap):
        table = nn.Embedding(9001, 10, sparse=kind != "Adam")
        optimizer = wrap(getattr(optim, kind)(table.parameters()), table)
        fit(table, optimizer, lambda step: torch.arange(hvd.rank() + step, 9001, 700), range(3))
        sizes.append(state_bytes(optimizer))
        return table.state_dict(), consolidated(optimizer)

    assert_same_bits(train)
    assert sizes[1] < 0.34 * sizes[0]


@on_ranks(SHM3)
def test_sparse_momentum_is_consolidated_and_loaded():
    def train(wrap):
        table = nn.Embedding(9001, 10, sparse=True)
        optimizer = wrap(optim.SGD(table.parameters(), 0.1, momentum=0.5), table)
        for steps in (range(2), range(2, 4)):
            fit(table, optimizer, lambda step: torch.arange(hvd.rank() + step, 9001, 700), steps)
            optimizer.consolidate_state_dict()
            optimizer.load_state_dict(hvd.broadcast_object(optimizer.state_dict() if hvd.rank() == 0 else None))
        return table.state_dict()

    assert_same_bits(train)


@on_ranks(SHM2)
@pytest.mark.parametrize("precision", ["scaler", "fused scaler", "amp before", "amp after"])
def test_loss_scaling_with_an_overflow_and_a_resume(precision):
    def train(wrap):
        def build():
            model = mlp(4, 200, 200, 1)
            optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-4, fused=precision == "fused scaler" or None)
            if precision == "amp after":
                wrap(optimizer, model)
            if "amp" in precision:
                amp.initialize(model, optimizer, opt_level="O2", verbosity=0, max_loss_scale=64)
            return model, optimizer if precision == "amp after" else wrap(optimizer, model)

        (model, optimizer), scaler = build(), torch.amp.GradScaler("cpu", enabled="scaler" in precision)
        for step in range(5):
            optimizer.zero_grad()
            loss = model(rows(step)).square().mean() * (torch.inf if (step, hvd.rank()) == (1, 1) else 1)
            if "amp" in precision:
                with amp.scale_loss(loss, optimizer) as scaled:
                    scaled.backward()
            else:
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if step == 2:
                optimizer.consolidate_state_dict()
                saved = hvd.broadcast_object((model.state_dict(), optimizer.state_dict()) if hvd.rank() == 0 else None)
                model, optimizer = build()
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
        return model.state_dict(), consolidated(optimizer)

    assert_same_bits(train)


@on_ranks(SHM3, GLOO2)
def test_a_joined_rank_hands_its_share_over_and_gets_one_back():
    def train(wrap):
        model = lopsided()
        optimizer = wrap(optim.AdamW(model.parameters(), 0.01), model)
        for lengths in ([0, 2, 4], [3, 1, 2], [2, 2, 2]):
            fit(model, optimizer, rows, range(lengths[hvd.rank()]))
            hvd.join()
            last = max(range(hvd.size()), key=lengths.__getitem__)
            hvd.broadcast_parameters(model.state_dict(), last)
            hvd.broadcast_optimizer_state(optimizer, last)
        assert optimizer.state
        return model.state_dict(), consolidated(optimizer)

    assert_same_bits(train)


@on_ranks(SHM3)
@pytest.mark.parametrize("loader", ["every rank", "the root"])
def test_a_checkpoint_loads_on_another_number_of_ranks(loader):
    pair = hvd.add_process_set([0, 2])

    def train(wrap):
        model = lopsided()
        first = wrap(optim.Adam(model.parameters(), 0.01), model, process_set=pair)
        fit(model, first, rows, range(2))
        first.consolidate_state_dict()
        torch.save(first.state_dict() if hvd.rank() == 0 else None, file := io.BytesIO())
        saved = torch.load(io.BytesIO(hvd.broadcast_object(file.getvalue())), weights_only=True)
        second = wrap(optim.Adam(model.parameters(), 5.0), model)
        if loader == "every rank" or hvd.rank() == 0:
            second.load_state_dict(saved)
            torch.testing.assert_close(second.state_dict()["state"], saved["state"], rtol=0, atol=0)
        hvd.broadcast_parameters(model.state_dict(), 0)
        if loader == "the root":
            hvd.broadcast_optimizer_state(second, 0)
        return fit(model, second, rows, range(2)).state_dict()

    try:
        assert_same_bits(train)
    finally:
        hvd.remove_process_set(pair)


@on_ranks(SHM3)
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping"])
def test_a_state_that_one_rank_alone_has_loaded_is_refused_until_it_is_broadcast(when):
    def train(wrap):
        model = lopsided()
        first = wrap(optim.Adam(model.parameters(), 0.01), model)
        fit(model, first, rows, range(2))
        saved, second = consolidated(first), optim.Adam(model.parameters(), 0.01)
        del first
        if when == "after wrapping":
            wrap(second, model)
        if hvd.rank() == 1:
            second.load_state_dict(second.state_dict() | {"state": saved})
        if when == "before wrapping":
            wrap(second, model)
        if shards_of(second):
            with pytest.raises(MismatchError, match="loaded only on rank 1"):
                fit(model, second, rows, [0])
        hvd.broadcast_optimizer_state(second, 1)
        return fit(model, second, rows, range(2)).state_dict()

    assert_same_bits(train)


@on_ranks(SHM3, GLOO2)
@pytest.mark.parametrize("loaded", ["weights", "state"])
def test_a_load_on_one_rank_in_the_middle_of_training_is_refused_until_it_is_broadcast(loaded):
    def train(wrap):
        model = lopsided()
        optimizer = wrap(optim.Adam(model.parameters(), 0.01), model)
        weights = copy.deepcopy(fit(model, optimizer, rows, range(2)).state_dict())
        state = copy.deepcopy(consolidated(optimizer))
        settings = hvd.broadcast_object(optimizer.state_dict() if hvd.rank() == 0 else None)
        fit(model, optimizer, rows, range(3))
        if hvd.rank() == 1 and loaded == "weights":
            model.load_state_dict(weights)
        elif hvd.rank() == 1:
            optimizer.load_state_dict(settings | {"state": state})
        if shards_of(optimizer):
            with pytest.raises(MismatchError, match="replicas differ" if loaded == "weights" else "only on rank 1"):
                fit(model, optimizer, rows, [0])
        hvd.broadcast_parameters(model.state_dict(), 1)
        hvd.broadcast_optimizer_state(optimizer, 1)
        return fit(model, optimizer, rows, range(2)).state_dict()

    assert_same_bits(train)


@on_ranks(SHM2)
def test_one_rank_may_swap_its_weights_for_an_evaluation_and_put_them_back():
    def train(wrap):
        model = lopsided()
        optimizer = wrap(optim.Adam(model.parameters(), 0.01), model)
        first = copy.deepcopy(model.state_dict())
        latest = copy.deepcopy(fit(model, optimizer, rows, range(2)).state_dict())
        if hvd.rank() == 0:
            model.load_state_dict(first)
            model.load_state_dict(latest)
        return fit(model, optimizer, rows, range(2)).state_dict()

    assert_same_bits(train)


@on_ranks(SHM2)
def test_state_is_whole_or_refused():
    model = mlp(4, 8, 8, 1)
    optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()), shard_state=True)
    assert optimizer.state_dict()["state"] == {}
    for _ in range(2):
        fit(model, optimizer, rows, [0])
        for take in (
            optimizer.state_dict,
            lambda: copy.deepcopy(optimizer),
            lambda: hvd.DistributedOptimizer(optimizer),
        ):
            with pytest.raises(RuntimeError, match="consolidate_state_dict"):
                take()
        optimizer.consolidate_state_dict()
        if hvd.rank() == 0:
            assert len(optimizer.state_dict()["state"]) == len(copy.deepcopy(optimizer).state_dict()["state"]) == 6


class SignDescent(optim.Optimizer):
    """Its momentum is nested, and its count of steps belongs to no parameter."""

    def __init__(self, parameters, uses_norm=False):
        super().__init__(parameters, {"lr": 0.1})
        self.uses_norm = uses_norm

    def entry_of(self, parameter):
        return self.state[parameter]

    @torch.no_grad()
    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            entry = self.entry_of(parameter)
            (mean,) = entry.setdefault("moments", {"first": [torch.zeros_like(parameter, dtype=torch.float64)]})[
                "first"
            ]
            mean.mul_(0.9).add_(parameter.grad)
            if self.uses_norm:
                entry["norms"] = torch.stack([mean.norm(), parameter.norm()])
            parameter -= mean.sign() * 0.1 / self.state["count"] / (1 + sum(entry.get("norms", [])))


@on_ranks(SHM2)
@pytest.mark.parametrize("nature", ["elementwise", "per_tensor"])
def test_another_optimizer_is_sharded_as_its_user_states_and_keeps_all_its_state(nature):
    sizes = []

    def train(wrap):
        model = lopsided()
        optimizer = wrap(SignDescent(model.parameters(), nature == "per_tensor"), model)
        state = hvd.elastic.TorchState(model, optimizer)
        fit(model, optimizer, rows, range(2))
        state.commit()
        fit(model, optimizer, rows, [9])
        state.restore()
        state.sync()
        fit(model, optimizer, rows, [2])
        held = [optimizer.state[each]["moments"]["first"][0] for each in model.parameters() if each in optimizer.state]
        sizes.append(max(hvd.allgather_object(sum(each.numel() for each in held))))
        saved = consolidated(optimizer)
        assert saved["count"] == 3 and saved[2]["moments"]["first"][0].dtype == torch.float64
        return model.state_dict(), saved

    assert_same_bits(train, nature)
    assert (sizes[1] < 0.53 * sizes[0]) == (nature == "elementwise")


@on_ranks(SHM2)
def test_state_that_contradicts_the_statement_is_refused_at_the_first_step():
    class KeyedByShape(SignDescent):
        def entry_of(self, parameter):
            return self.state[str(parameter.shape)]

    for kind, nature, words in (SignDescent, "elementwise", "per_tensor"), (KeyedByShape, "per_tensor", "other keys"):
        model = lopsided()
        optimizer = hvd.DistributedOptimizer(kind(model.parameters(), uses_norm=True), shard_state=nature)
        with pytest.raises(MismatchError, match=words):
            fit(model, optimizer, rows, [0])


@on_ranks(SHM3)
def test_parameters_in_the_same_memory_keep_both_updates():
    def train(wrap):
        model = mlp(4, 200, 200, 200, 200, 1)
        model[4].weight = nn.Parameter(model[2].weight.detach())
        model[6].bias = nn.Parameter(model[2].weight.detach()[-1])
        return fit(model, wrap(optim.Adam(model.parameters(), 0.01), model), rows, range(3)).state_dict()

    assert_same_bits(train)


@on_ranks(SHM2)
def test_what_cannot_be_sharded_is_refused_and_left_as_it_was():
    def variant(**members):
        return type("Variant", (optim.Adam,), members)(parameters)

    parameters = list(mlp(4, 1).parameters())
    for optimizer, options, words in [
        (optim.LBFGS(parameters), {"shard_state": "per_tensor"}, "LBFGS cannot be sharded, because it calls its"),
        (SignDescent(parameters), {}, 'SignDescent is not one. Pass shard_state="elementwise"'),
        (variant(), {}, "Variant is not one"),
        (variant(eval=lambda _: None), {"shard_state": "elementwise"}, r"has an eval\(\) method"),
        (variant(state_dict=lambda _: {}), {"shard_state": "elementwise"}, r"has a state_dict\(\) of its own"),
        (optim.Adam(parameters), {"shard_state": "rows"}, "must be False, True"),
        (optim.Adam(parameters), {"op": hvd.Adasum}, "Adasum"),
        (optim.Adam(parameters), {"average_weights_every": 2}, "average_weights_every"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(optimizer, **{"shard_state": True} | options)
        assert not hasattr(optimizer, "synchronize") and not optimizer.state


@on_ranks(SHM2)
def test_a_pickle_whose_class_was_sharded_without_a_statement_opens_whole():
    model = mlp(4, 1)
    optimizer = hvd.DistributedOptimizer(SignDescent(model.parameters()))
    fit(model, optimizer, rows, [0])
    restore, (kind, state, names, options, *rest) = optimizer.__reduce_ex__(4)
    opened = restore(kind, state, names, options | {"shard_state": True}, *rest)
    assert opened.shard_state is False
    torch.testing.assert_close(opened.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 700), st.booleans()), max_size=5), max_size=3),
    st.sets(st.integers(0, 8), min_size=1),
)
def test_every_row_has_one_owner_and_a_new_group_moves_none(shapes, ranks):
    groups = [
        [ParameterInfo(f"{g}.{t}", r, c, f, True) for t, (r, c, f) in enumerate(each)] for g, each in enumerate(shapes)
    ]
    assignment = assign(groups, sorted(ranks))
    for tensor in (each for group in groups for each in group):
        pieces = sorted(assignment[tensor.name].values())
        assert [0, *(stop for _, stop in pieces)] == [*(start for start, _ in pieces), tensor.rows]
        assert all(start < stop and start * tensor.row_length % 64 == 0 for start, stop in pieces)
        assert assignment[tensor.name].keys() <= ranks
    assert assign(groups[:-1], sorted(ranks)).items() <= assignment.items()
    assert assign([each[::-1] for each in groups], sorted(ranks)) == assignment


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=9))
def test_a_share_is_copied_to_another_host_if_there_is_one(hosts):
    for rank, partner in enumerate(partners(hosts)):
        assert partner != rank and (hosts[partner] != hosts[rank] or len(set(hosts)) == 1)
