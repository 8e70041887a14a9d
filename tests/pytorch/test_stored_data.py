"""What users have stored with an earlier release still loads, and what they store now names only public paths."""

import io
import pickletools
import re
from pathlib import Path

import cloudpickle
import pytest
import torch
from reference import assert_replicas_identical, batches, fit

import horovod.torch as hvd
from ranks import SHM2, on_ranks

# Written by commit 712801a: three pairs of a model and an Adam that has taken one step, and a model under amp O2.
FORMAT_1 = Path(__file__).with_name("format1") / "pickles.pt"


def assert_loads_and_trains(file):
    stored = torch.load(file, weights_only=False)
    assert stored["op"] is hvd.Max and stored["set"] is hvd.global_process_set
    assert stored["amp"](torch.ones(1, 4)).dtype == torch.float32 and stored["amp"].weight.dtype == torch.float16
    assert (stored["sum"][1].op, stored["sum"][1].backward_passes_per_step) == (hvd.Sum, 2)
    for kind in ("sum", "powersgd", "local"):
        model, optimizer = stored[kind]
        before = model[0].weight.clone()
        fit(model, optimizer, batches([hvd.rank()]), range(3))
        assert optimizer.state[model[0].weight]["step"] == 4 and not torch.equal(model[0].weight, before)
        assert_replicas_identical(list(model.parameters()))


@on_ranks(SHM2)
def test_pickles_of_format_1_load_and_train():
    assert_loads_and_trains(FORMAT_1)


@on_ranks(SHM2)
@pytest.mark.parametrize("module", ["pickle", "cloudpickle"])
def test_new_pickles_name_only_public_paths(module):
    stored = torch.load(FORMAT_1, weights_only=False)
    data = __import__(module).dumps(stored)
    names = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str) and "horovod" in text]
    assert "horovod.torch.optimizer" in names and not [name for name in names if re.search(r"\._|/", name)]
    torch.save(cloudpickle.loads(data), file := io.BytesIO())
    assert_loads_and_trains(io.BytesIO(file.getvalue()))


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        hvd.optimizer._restore(torch.optim.SGD, {}, {}, {}, hvd.global_process_set, 99)
