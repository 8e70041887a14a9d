"""The warnings for ordinary mistakes, and --detect-nan. A warning comes once in a job, so each test has its own."""

import inspect
import re
import sys

import pytest

from ranks import run_script

SETUP = """
    hvd.init()
    rank = hvd.rank()

    def build(wrap=True, broadcast=True, kind=torch.optim.Adam, keywords={}, **options):
        torch.manual_seed(rank)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        optimizer = kind(model.parameters(), 0.01, **keywords)
        if wrap:
            hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        if broadcast:
            hvd.broadcast_parameters(model.state_dict(), 0)
        return model, optimizer

    def train(model, optimizer, steps, scaler=None, poison=None, before_step=lambda: None):
        for step in range(1, steps + 1):
            rows = torch.randn(4, 4)
            optimizer.zero_grad()
            loss = (model(rows) - rows).square().mean()
            if step == poison:
                loss = loss + model[1].bias.sum() * float("nan")
            (scaler.scale(loss) if scaler else loss).backward()
            before_step()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
"""


def run(folder, body, **options):
    """Return the exit code, the warnings of the checks, and the whole output."""
    code, output = run_script(folder, f"{inspect.cleandoc(SETUP)}\n{inspect.cleandoc(body)}", **options)
    return code, re.findall("After step .*", output), output


def test_each_mistake_is_named_once_and_listed_in_the_report(tmp_path):
    body = """
        model, optimizer = build(wrap=False)
        hvd.broadcast_optimizer_state(optimizer, 0)  # Neither this nor the sync combines any gradients.
        hvd.elastic.TorchState(model, optimizer).sync()
        train(model, optimizer, 200)

        model, optimizer = build()
        for _ in range(2):
            if rank == 2:
                model[1].weight.data.view(torch.int32)[3, 3] ^= 1
            train(model, optimizer, 1)

        model, optimizer = build()
        torch.manual_seed(0)
        train(model, optimizer, 20)

        train(*build(), 100, poison=3 if rank else None)
    """
    code, warnings, output = run(tmp_path, body, ranks=3, flags=["--report"])
    assert code == 0 and len(warnings) == 4, output
    for text in (
        "hvd.DistributedOptimizer(optimizer",
        "'1.weight' on rank 2 is not what ranks 0, 1 hold. Rank 0's values are copied",
        "DistributedSampler",
        "--detect-nan",
    ):
        assert sum(text in warning for warning in warnings) == 1, output
    assert len(re.findall(r"  after step \d+: ", output)) == 4, output


@pytest.mark.parametrize("launcher", ["horovodrun", "torchrun"])
def test_a_job_without_a_broadcast_fails_in_its_first_step(tmp_path, launcher):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    options = {"ranks": 0, "prefix": [*torchrun, "--nproc-per-node=2"]} if launcher == "torchrun" else {}
    code, _, output = run(tmp_path, "train(*build(broadcast=False), 1)", **options)
    assert code and "In step 1, the replicas differ" in output and "broadcast_parameters" in output, output


def test_the_checks_can_be_turned_off(tmp_path):
    body = "train(*build(wrap=False), 200); train(*build(broadcast=False), 50, poison=2)"
    assert run(tmp_path, body, flags=["--no-checks"]) == (0, [], "")


def test_sound_loops_raise_no_alarm_even_with_detect_nan(tmp_path):
    body = """
        model, optimizer = build(wrap=False)
        train(model, optimizer, 210, before_step=lambda: [hvd.allreduce_(each.grad) for each in model.parameters()])

        train(*build(average_weights_every=7), 100)
        train(*build(op=hvd.Adasum), 100)
        train(*build(shard_state=True), 100)
        train(*build(compression=hvd.Compression.powersgd(1)), 100)
        train(*build(process_set=hvd.add_process_set([0, 2])), 100)
        model, optimizer = build()
        train(model, optimizer, 5 + 50 * rank)
        hvd.join()
        for keywords in {}, {"fused": True}:
            scaler = torch.amp.GradScaler("cpu", 2.0**127)
            train(*build(keywords=keywords), 60, scaler, poison=47 if rank else None)

        model, optimizer = hvd.amp.initialize(*build(), opt_level="O2", verbosity=0)
        for step in range(60):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 4)).square().mean() * (float("inf") if (step, rank) == (3, 1) else 1)
            with hvd.amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()

        # A frozen layer differs between the ranks, and another starts with a mask.
        model, optimizer = build()
        model[0].requires_grad_(False).bias.add_(rank)
        model.mask = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
        optimizer.add_param_group({"params": [model.mask]})
        model.register_forward_hook(lambda module, _, output: output * module.mask.exp().sum())
        train(model, optimizer, 100)

        model, optimizer = build()
        for factor in [0] * 10 + [1] * 50:  # The gradients are the same on all ranks, and constant.
            optimizer.zero_grad()
            (model[0].weight.sum() * factor).backward()
            optimizer.step()
    """
    code, warnings, output = run(tmp_path, body, ranks=3, flags=["--report", "--detect-nan"])
    assert (code, warnings) == (0, []) and "The checks found no mistake." in output, output


def test_detect_nan_names_the_rank_that_sent_it(tmp_path):
    body = """
        def report(action):
            try:
                action()
            except FloatingPointError as error:
                print(error)
            assert all(each.isfinite().all() for each in model.parameters())

        def closure():  # The second pass adds to a gradient that is NaN on every rank by then.
            (model[0].bias.sum() * (1 if rank else float("inf"))).backward()
            model[0].bias.sum().backward()

        model, optimizer = build()
        report(lambda: train(model, optimizer, 9, poison=5 if rank else None))
        model, optimizer = build()
        report(lambda: optimizer.step(closure))
    """
    code, _, output = run(tmp_path, body, ROUNDEL_DETECT_NAN="1")
    assert code == 0, output
    assert output.count("in step 5, the gradient of '1.bias' is NaN or infinite on rank 1.") == 2, output
    assert output.count("in step 1, the gradient of '0.bias' is NaN or infinite on rank 0.") == 2, output


def test_an_elastic_reset_and_a_newcomer_raise_no_alarm(tmp_path):
    body = """
        model, optimizer = build()

        @hvd.elastic.run
        def run(state):
            while state.rounds < 20:
                train(model, optimizer, 5)
                if state.rounds == 3 and hvd.rank() == 1 and not os.path.exists("killed"):
                    open("killed", "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)
                state.rounds += hvd.size() == 3  # so that the job waits for the newcomer
                state.commit()

        run(hvd.elastic.TorchState(model, optimizer, rounds=0))
    """
    (tmp_path / "discover").write_text("#!/bin/sh\necho 127.0.0.1:1\necho 127.0.0.2:2\n")
    (tmp_path / "discover").chmod(0o700)
    flags = ["--min-np", "2", "--host-discovery-script", tmp_path / "discover", "--report"]
    code, warnings, output = run(tmp_path, body, ranks=3, flags=[*flags, "--blacklist-cooldown-range", "0.1", "0.1"])
    assert (code, warnings) == (0, []) and "The checks found no mistake." in output, output


def test_a_script_that_uses_ddp_and_a_compiled_step_are_left_alone(tmp_path):
    body = """
        torch.distributed.init_process_group("gloo")
        model, optimizer = build(wrap=False)
        train(torch.nn.parallel.DistributedDataParallel(model), optimizer, 210)
        torch.distributed.destroy_process_group()
        for wrap in False, True:
            model, optimizer = build(wrap, kind=torch.optim.SGD)
            optimizer.step = torch.compile(optimizer.step, backend="eager")
            train(model, optimizer, 50)
    """
    code, warnings, output = run(tmp_path, body, flags=["--report"], GLOO_SOCKET_IFNAME="lo")
    assert (code, warnings) == (0, []) and "The checks found no mistake." in output, output
