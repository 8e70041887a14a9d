import itertools

import torch
from reference import assert_matches_one_process, mlp

import horovod.torch as hvd
from ranks import GLOO2, SHM2, on_ranks


@on_ranks(SHM2, GLOO2)
def test_all_ranks_skip_what_one_process_skips():
    for style, fused, group in itertools.product(["plain", "clip", "recipe"], [None, True], [1, 2]):

        def loop(wrap, batch, style=style, fused=fused, group=group):
            model, scaler = mlp(4, 8, 1), torch.amp.GradScaler("cpu", 256.0)
            sgd = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
            optimizer = wrap(sgd, model, backward_passes_per_step=group)
            is_wrapped = hasattr(optimizer, "synchronize")
            for step, passes in enumerate([group, group, 1, 1, group]):
                optimizer.zero_grad()
                for at in range(passes):
                    with torch.autocast("cpu", torch.float16):
                        loss = model(batch(2 * step + at)).float().square().mean()
                    overflows = step in (1, 3) and at == 0 and (hvd.rank() == 1 or not is_wrapped)
                    scaler.scale(loss * (torch.inf if overflows else 1)).backward()
                if is_wrapped and (style == "recipe" or (style == "clip" and passes < group)):
                    optimizer.synchronize()
                if style != "plain":
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                with optimizer.skip_synchronize() if is_wrapped and style != "plain" else torch.enable_grad():
                    scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 64
            return model

        assert_matches_one_process(loop, 1e-3, torch.float32)
