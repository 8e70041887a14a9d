"""The checks for mistakes under Lightning."""

import re

from ranks import run_script

FIT = """
    import lightning.pytorch as pl
    from horovod.lightning import HorovodStrategy

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def training_step(self, rows, number):
            return (self.layer(rows) - rows).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    torch.manual_seed(0)
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, use_distributed_sampler=False)
    trainer = pl.Trainer(strategy=HorovodStrategy(), accelerator="cpu", max_epochs=1, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(100, 3)))
"""


def test_a_missing_sampler_is_the_only_warning(tmp_path):
    code, output = run_script(tmp_path, FIT)
    assert code == 0, output
    (warning,) = re.findall("After step .*", output)
    assert "every rank computes the same gradients" in warning
