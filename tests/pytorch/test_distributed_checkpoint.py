"""torch.distributed.checkpoint in a Horovod script keeps every rank's part, or is refused."""

import inspect

import pytest
import torch.distributed.checkpoint as dcp

from horovod.torch._backend import IS_SUPPORTED
from ranks import run_script


@pytest.mark.skipif(not IS_SUPPORTED or "no_dist" not in inspect.signature(dcp.save).parameters, reason="too old")
def test_a_save_needs_a_default_group_or_no_dist(tmp_path):
    script = """
        import pytest
        from torch.distributed.checkpoint import FileSystemReader, async_save, load, save

        def keys(folder):
            return sorted(FileSystemReader(folder).read_metadata().state_dict_metadata)

        hvd.init()
        name = f"part {hvd.rank()}"
        for function in (save, async_save):
            with pytest.raises(ValueError, match="hvd.init_process_group"):
                function({name: torch.ones(2)}, checkpoint_id="refused")
        save({name: torch.ones(2)}, checkpoint_id=name, no_dist=True)
        load(loaded := {name: torch.zeros(2)}, checkpoint_id=name)
        assert keys(name) == [name] and loaded[name].tolist() == [1, 1]
        hvd.init_process_group()
        save(loaded, checkpoint_id="shared")
        assert keys("shared") == ["part 0", "part 1"]
    """
    code, output = run_script(tmp_path, script)
    assert code == 0 and not (tmp_path / "refused").exists(), output
