"""An unchanged Hugging Face script recovers on GPUs. It is not in extras/, so that `make test-simgpu` finds it."""

import importlib.util

import pytest

from trainer_jobs import HUGGING_FACE, Job, resumed_steps


@pytest.mark.gpu(count=2)
def test_the_trainer_recovers_on_gpus(tmp_path):
    if importlib.util.find_spec("transformers") is None:
        pytest.importorskip("transformers")
    whole, broken = (Job(tmp_path / name, HUGGING_FACE, device="cuda", epochs=2) for name in ("whole", "broken"))
    whole.run(keeps=False)
    output = broken.survive((0, "forward", 4, "SIGKILL"), (1, "update", 3, "SIGKILL"))
    assert resumed_steps(output) == [1, 4], output
    assert broken.results() == whole.results()
