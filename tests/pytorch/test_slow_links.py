"""bfloat16, PowerSGD and local SGD."""

import copy
import pickle
import time

import pytest
import torch
from torch import nn

import horovod.torch as hvd
from horovod.common.exceptions import MismatchError
from ranks import GLOO2, HOSTS3, SHM2, SHM3, on_ranks, run_script


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def wrap(model, lr=0.1, **options):
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr), model.named_parameters(), **options)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(4, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 40), nn.Tanh(), nn.Linear(40, 1)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss_of(model, step, rank=None):
    rows = noise(8, 4, 3, 3, seed=10 * step + (hvd.rank() if rank is None else rank))
    return (model(rows).squeeze(1) - rows[:, 0, 0, 0]).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def are_replicas_alike(model):
    return all(torch.equal(each, weights(model)) for each in hvd.allgather(weights(model)[None]))


def reduced(model, optimizer, gradient):
    optimizer.zero_grad()
    (model.weight * gradient).sum().backward()
    optimizer.step()
    return model.weight.grad


@on_ranks(SHM2, GLOO2)
def test_bf16_keeps_what_fp16_would_overflow():
    mean = hvd.allreduce(torch.full((2000,), 2.0**70 * (1 + hvd.rank())), compression=hvd.Compression.bf16)
    assert mean.dtype == torch.float32 and (mean == 1.5 * 2.0**70).all()
    model, exact = network(), network()
    train(model, wrap(model, compression=hvd.Compression.bf16), range(3))
    train(exact, wrap(exact), range(3))
    assert 0 < (weights(model) - weights(exact)).abs().max() < 1e-2 and are_replicas_alike(model)


@on_ranks(SHM3, HOSTS3)
def test_powersgd_is_exact_for_a_low_rank_and_sends_the_rest_later():
    torch.manual_seed(0)
    model = nn.Linear(50, 40, bias=False)
    optimizer = wrap(model, compression=hvd.Compression.powersgd(rank=4))
    thin = [noise(40, 1, seed=rank) @ noise(1, 50, seed=9 + rank) for rank in range(hvd.size())]
    torch.testing.assert_close(reduced(model, optimizer, thin[hvd.rank()]), sum(thin) / hvd.size(), atol=1e-3, rtol=0)

    full = [noise(40, 50, seed=rank) for rank in range(hvd.size())]
    total = reduced(model, optimizer, full[hvd.rank()])
    assert torch.linalg.matrix_rank(total) == 4
    total = total + sum(reduced(model, optimizer, 0 * total) for _ in range(30))
    torch.testing.assert_close(total, sum(full) / hvd.size(), atol=1e-3, rtol=0)


@on_ranks(SHM2, GLOO2)
def test_powersgd_learns_through_an_overflow_and_a_join():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer, before = wrap(model, compression=hvd.Compression.powersgd(rank=2)), loss_of(model, 999).item()
    for step in range(80):
        optimizer.zero_grad()
        overflows = step == 5 and hvd.rank() == 1
        scaler.scale(loss_of(model, step) * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15 and are_replicas_alike(model) and loss_of(model, 999) < before / 10
    train(model, optimizer, range(1 + 2 * hvd.rank()))
    hvd.join()
    assert weights(model).isfinite().all()


@on_ranks(SHM2)
def test_powersgd_resumes_exactly_from_its_state_and_alike_without():
    model, compression = network(), hvd.Compression.powersgd(rank=2, start_step=1)
    optimizer = wrap(model, compression=compression)
    train(model, optimizer, range(3))
    saved, state = copy.deepcopy(model.state_dict()), pickle.dumps(compression.state_dict())
    train(model, optimizer, range(3, 6))
    for loaders in ([0, 1], [0]):
        resumed, compression = network(), hvd.Compression.powersgd(rank=2, start_step=1)
        resumed.load_state_dict(saved)
        if hvd.rank() in loaders:
            compression.load_state_dict(pickle.loads(state))
        train(resumed, wrap(resumed, compression=compression), range(3, 6))
        assert are_replicas_alike(resumed) and torch.equal(weights(resumed), weights(model)) == (len(loaders) == 2)


@on_ranks(SHM2)
def test_a_compressor_serves_one_optimizer_or_its_successor():
    model, compression = network(), hvd.Compression.int8()
    optimizers = [wrap(model, compression=compression) for _ in range(2)]
    with pytest.raises(ValueError, match="Make one for each"):
        wrap(network(), compression=compression)
    optimizers.clear()
    wrap(network(), compression=compression)


def test_powersgd_goes_on_after_a_kill(tmp_path):
    body = """
    hvd.init()
    torch.manual_seed(hvd.rank())
    is_doomed, model = hvd.rank() == 0, torch.nn.Linear(30, 30)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 3), compression=hvd.Compression.powersgd())

    @hvd.elastic.run
    def train(state):
        for state.step in range(state.step, 100):
            optimizer.zero_grad()
            (loss := model(torch.randn(64, 30)).square().mean()).backward()
            if is_doomed and state.step == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            state.commit()
        assert torch.equal(*hvd.allgather(model.weight.detach()[None])) and loss < 1e-3, loss

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    """
    code, output = run_script(tmp_path, body, ranks=3, flags=["--min-np", "2"])
    assert code == 0 and "going back to the last commit" in output, output


@on_ranks(SHM2)
def test_powersgd_starts_when_told():
    model, gradient = nn.Linear(50, 40, bias=False), noise(40, 50, seed=0)
    optimizer = wrap(model, compression=hvd.Compression.powersgd(start_step=2))
    assert [int(torch.linalg.matrix_rank(reduced(model, optimizer, gradient))) for _ in range(3)] == [40, 40, 4]


@on_ranks(SHM2)
def test_options_that_do_not_fit_are_refused():
    powersgd = hvd.Compression.powersgd
    for call, words in [
        (lambda: powersgd(rank=0), "rank must be"),
        (lambda: wrap(network(), compression=powersgd), "needs a call"),
        (lambda: wrap(network(), compression=powersgd(), op=hvd.Adasum), "averages or sums"),
        (lambda: hvd.allreduce(torch.ones(1), compression=powersgd()), "DistributedOptimizer"),
        (lambda: wrap(network(), average_weights_every=0), "average_weights_every must be"),
        (lambda: wrap(network(), average_weights_every=2, op=hvd.Sum), "Leave op and compression out"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(RuntimeError, match=r"rank=1.* on rank 0 but .*rank=2"):
        train(model := network(), wrap(model, compression=powersgd(rank=1 + hvd.rank())), range(1))


@on_ranks(SHM3, GLOO2)
def test_local_sgd_matches_replicas_in_one_process():
    model, replicas = network(), [network() for _ in range(hvd.size())]
    optimizer = wrap(model, average_weights_every=3)
    for step in range(7):
        train(model, optimizer, [step])
        if step == 6:
            optimizer.average_weights()
        for rank, replica in enumerate(replicas):
            replica.zero_grad()
            loss_of(replica, step, rank).backward()
            torch.optim.SGD(replica.parameters(), 0.1).step()
        if is_averaged := step in (2, 5, 6):
            for alike in zip(*(replica.parameters() for replica in replicas), strict=True):
                mean = sum(alike).detach() / len(alike)
                for parameter in alike:
                    parameter.data.copy_(mean)
        assert are_replicas_alike(model) == is_averaged
        torch.testing.assert_close(weights(model), weights(replicas[hvd.rank()]))


@on_ranks(SHM2)
def test_local_sgd_leaves_a_joined_rank_out_of_the_average():
    model, alone = network(), network()
    optimizer = wrap(model, average_weights_every=2)
    if hvd.rank() == 0:
        train(model, optimizer, range(2))
        train(alone, torch.optim.SGD(alone.parameters(), 0.1), range(2))
    hvd.join()
    torch.testing.assert_close(weights(model), hvd.broadcast_object(weights(alone)))


@on_ranks(SHM2)
def test_join_names_a_rank_that_took_every_step_of_local_sgd():
    model = network()
    train(model, wrap(model, average_weights_every=8), range(1 if hvd.rank() else 5))
    time.sleep(0.3 * hvd.rank())  # Rank 1 is to join last.
    assert hvd.join() == 0


@on_ranks(SHM2)
def test_local_sgd_with_a_closure_notices_a_missing_broadcast():
    torch.manual_seed(hvd.rank())
    model = nn.Linear(4, 1)
    with pytest.raises(MismatchError, match="the replicas differ"):
        wrap(model, average_weights_every=4).step(lambda: model(torch.ones(4)).backward())


@on_ranks(SHM2)
def test_local_sgd_after_a_warm_up_skips_a_peers_overflow_even_after_unscaling():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    train(model, optimizer := wrap(model), range(1))
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), average_weights_every=2)
    for step in range(3):
        before = weights(model)
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (torch.inf if step == 0 and hvd.rank() else 1)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(weights(model), before) == (step == 0) and are_replicas_alike(model) == (step != 1)
