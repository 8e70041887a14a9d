"""The record of a real job that never imports horovod."""

import json
import re

from watch.plain_jobs import line_of, run_plain


def test_a_hang_leaves_each_ranks_stack_calls_and_figures(tmp_path):
    body = """
        def read_batch(step, batch):
            if step == 5 and dist.get_rank() == 1:
                time.sleep(100)  # the hang

        dist.init_process_group("gloo")
        model = DDP(net())
        train(model, torch.optim.SGD(model.parameters(), 0.1), 10, before_step=read_batch)
        """
    code, output = run_plain(tmp_path, body, "--output-filename logs --stall-check-shutdown-time-seconds 2")
    record = json.loads((tmp_path / "logs/record.json").read_text())
    assert code == record["exit_code"] == 1, output
    assert [event["kind"] for event in record["events"]] == ["start", "stall", "failure", "end"]
    (snapshot,) = record["snapshots"]
    waiting, late = (group["threads"]["MainThread"] for group in snapshot["stacks"])
    assert re.search(f"{line_of(tmp_path, 'the hang')} in read_batch", late[-1]) and "in train" in late[-2]
    assert any(re.search(line_of(tmp_path, "the pass"), frame) for frame in waiting)
    assert any("all_reduce" in call for call in snapshot["calls"][0]["calls"]), snapshot["calls"]
    for rank in record["ranks"]:
        assert rank["step"] == 5 and rank["seconds_since_step"] >= 2 and rank["bytes"] > 0
        assert abs(sum(rank["step_parts"].values()) - rank["step_seconds"]) < 1e-5
    assert "past the stall limit" in (tmp_path / "logs/launcher.log").read_text()


def test_the_wait_for_a_slow_rank_is_not_counted_as_transfer(tmp_path):
    body = """
        dist.init_process_group("gloo")
        model = DDP(net())
        pause = lambda step, batch: time.sleep(0.2 * dist.get_rank())
        train(model, torch.optim.SGD(model.parameters(), 0.1), 12, before_step=pause)
        """
    code, output = run_plain(tmp_path, body, "--output-filename logs")
    quick, slow = json.loads((tmp_path / "logs/record.json").read_text())["ranks"]
    assert code == 0, output
    for parts in "step_parts", "total_parts":
        assert quick[parts]["waiting"] > quick[parts]["transfer"] and quick[parts]["waiting"] > slow[parts]["waiting"]
