"""Lightning scripts whose hooks, callbacks, buffers or batches make an exact resume hard."""

import re

import pytest

from ranks import run_script

pytest.importorskip("lightning")

SCRIPT = """
    import dataclasses, random
    import lightning
    from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging

    is_first = not os.path.exists("second")

    @dataclasses.dataclass
    class Batch:
        rows: torch.Tensor

    class Reshuffled(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.full((4,), row / 24) for row in random.Random(is_first).sample(range(24), 24))

    class Unfreezing(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.first)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.first, optimizer)

    class Module(lightning.LightningModule):
        def __init__(self, kind, stops):
            super().__init__()
            self.kind, self.stops = kind, stops
            self.first, self.second, self.teacher = (torch.nn.Linear(4, 4) for _ in range(3))
            self.teacher.requires_grad_(False)
            self.register_buffer("table", torch.ones(2**20))
            self.register_buffer("counts", torch.zeros(2**15))

        def on_train_epoch_start(self):
            self.teacher.load_state_dict(self.first.state_dict())

        def training_step(self, batch, number):
            if self.global_step >= 9:  # The step that fails is the first to change it.
                self.counts += 1
            if self.stops and self.global_step == 9:
                raise KeyError("stopped")
            rows = getattr(batch, "rows", batch)
            return (self.second(self.first(rows)) - self.teacher(rows) - self.counts[0]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.1)
            schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)] if self.kind == "averaging" else []
            return [optimizer], schedulers

    def fit(kind, stops):
        torch.manual_seed(0)
        module, loader = Module(kind, stops and is_first), torch.utils.data.DataLoader(torch.randn(48, 4), 4)
        if kind == "stream":
            loader = torch.utils.data.DataLoader(Reshuffled(), 4, collate_fn=lambda rows: Batch(torch.stack(rows)))
        averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None)
        callbacks = {"unfreezing": [Unfreezing()], "averaging": [averaging]}.get(kind, [])
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, **quiet)
        trainer.checkpoint_name = f"{kind}-{stops}"
        try:
            trainer.fit(module, loader)
            result = [weight.sum().item() for weight in module.parameters()]
        except (KeyError, ValueError) as error:
            result = error
        print("RESULT", kind, stops, result)

    for kind in os.environ["KINDS"].split():
        if is_first and kind != "stream":
            fit(kind, False)
        fit(kind, True)
"""


# DDP never reduces a weight that was frozen when it was made, so unfreezing is right on one rank only.
@pytest.mark.parametrize(("kinds", "ranks"), [("teacher averaging stream", 2), ("unfreezing stream", 1)])
def test_each_resumes_exactly_or_is_refused(tmp_path, kinds, ranks):
    outputs, flags = [], ["--checkpoint-dir", "saved", "--output-ranks", "0"]
    for _ in range(2):
        code, output = run_script(tmp_path, SCRIPT, ranks, flags, KINDS=kinds)
        assert code == 0, output
        outputs.append(output)
        (tmp_path / "second").touch()
    assert len(re.findall("RESULT .* True 'stopped'", outputs[0])) == len(kinds.split()), outputs[0]
    unbroken = dict(re.findall(r"RESULT (\w+) False (.*)", outputs[0]))
    resumed = dict(re.findall(r"RESULT (\w+) True (.*)", outputs[1]))
    assert "rows could be repeated or skipped" in resumed.pop("stream"), outputs[1]
    assert resumed == unbroken, outputs[1]
    sizes = [path.stat().st_size for path in tmp_path.glob("saved/state-stream-*/*/rank-0.pt")]
    assert max(sizes) < 2**20, "the constant table was stored a second time"


def test_a_restart_keeps_the_best_model_of_model_checkpoint(tmp_path):
    body = """
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(4, 1)

            def training_step(self, batch, number):
                if self.current_epoch == 2 and os.environ["ROUNDEL_RESTART_COUNT"] == "0":
                    raise KeyError("stopped")
                return self.net(batch).square().mean()

            def validation_step(self, batch, number):
                self.log("score", [5.0, 1.0, 3.0, 4.0][self.current_epoch])

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="score")
        loader = torch.utils.data.DataLoader(torch.ones(8, 4), 4)
        trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", callbacks=[best], enable_progress_bar=False)
        trainer.fit(Module(), loader, loader)
        print("BEST", best.best_model_score.item(), torch.load(best.best_model_path)["epoch"])
    """
    code, output = run_script(tmp_path, body, 1, ["--checkpoint-dir", "saved", "--max-restarts", "1", "--no-spares"])
    assert code == 0 and "resuming from" in output and "BEST 1.0 1" in output, output
