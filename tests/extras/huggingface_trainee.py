"""A Hugging Face script that knows nothing of Roundel. It trains in several ways, and writes what came of each."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH = 4 // SIZE
TOKENS = torch.randint(32, (21, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
TRAINING, HELD_OUT = ROWS[:16], ROWS[16:]


def tiny_model(seed=0):
    torch.manual_seed(seed)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def outcome(model, seen, logits):
    return {
        "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "seen": seen,
        "logits": logits.flatten().tolist(),
        "backend": dist.get_backend() if dist.is_initialized() else None,
    }


def record_rows(model):
    seen = []

    def record(module, _, inputs):
        seen.extend(inputs["input_ids"].tolist() if module.training else [])

    model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


def with_trainer(folder, resume_from=None, **options):
    model = tiny_model(seed=RANK)
    seen = record_rows(model)
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        save_steps=3,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(model, arguments, train_dataset=TRAINING)
    trainer.train(resume_from)
    trainer.save_model(folder / f"saved by {RANK}")
    return outcome(model, seen, trainer.predict(HELD_OUT).predictions) | {
        "loss": trainer.evaluate(HELD_OUT[:4])["eval_loss"]
    }


def with_accelerator(folder):
    accelerator = Accelerator()
    model = tiny_model(seed=RANK)
    seen = record_rows(model)
    loaders = (torch.utils.data.DataLoader(rows, BATCH) for rows in (TRAINING, HELD_OUT))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    prepared, optimizer, training, held_out = accelerator.prepare(model, optimizer, *loaders)
    for batch in training:
        optimizer.zero_grad()
        accelerator.backward(prepared(**batch).loss)
        optimizer.step()
    accelerator.save_model(prepared, folder / f"saved by {RANK}")
    prepared.eval()
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(prepared(**batch).logits) for batch in held_out])
    result = outcome(model, seen, logits)
    accelerator.end_training()  # This destroys the group, so the next run needs a new one.
    return result


def train_every_way(folder):
    return {
        "accelerator": with_accelerator(folder / "accelerator"),
        "trainer": with_trainer(folder / "trainer"),
        "use_cpu": with_trainer(folder / "use_cpu", use_cpu=True),
        "resumed": with_trainer(folder / "resumed", resume_from=str(folder / "trainer" / "checkpoint-3")),
    }


if __name__ == "__main__":
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(train_every_way(Path(sys.argv[1]))))
