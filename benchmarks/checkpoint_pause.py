"""One rank of the checkpoint benchmark: how long a checkpoint of 1 GB holds training, beside torch.save()."""

import os
import signal
import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn

import horovod.torch as hvd
from figures import ROUNDEL, publish
from turns import timed

TURNS = 5


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.environ["ROUNDEL_CHECKPOINT_DIR"] = folder
        hvd.init()
        model = nn.ParameterList(torch.randn(2_500_000) for _ in range(100))
        times: dict[str, list[float]] = {ROUNDEL: [], "torch.save": []}

        @hvd.elastic.run
        def train(state: hvd.elastic.TorchState) -> None:
            for _ in range(TURNS):
                # The worst case is a commit right after the one that is written, since it waits for the writer's copy.
                plain = timed(lambda: (state.commit(), state.commit()))
                os.kill(os.getpid(), signal.SIGUSR1)
                times[ROUNDEL].append(timed(lambda: (state.commit(), state.commit())) - plain)
                state._committer.checkpointer._writer.wait()
                (file := Path(folder, "plain.pt")).unlink(missing_ok=True)
                times["torch.save"].append(timed(lambda file=file: torch.save(model.state_dict(), file)))
                os.sync()

        train(hvd.elastic.TorchState(model))
    publish(
        {
            "pause for 1 GB (ms)": {name: statistics.median(each) * 1e3 for name, each in times.items()},
            "the job's first pause (ms)": {name: each[0] * 1e3 for name, each in times.items()},
        }
    )


if __name__ == "__main__":
    main()
