"""Fine-tune a small language model with Hugging Face's Trainer. Nothing in this script is Roundel's.

horovodrun -np 2 python examples/huggingface_lm.py
horovodrun -np 2 python examples/huggingface_lm.py --model path/to/model --text book.txt

It needs `pip install ".[huggingface]"`. The default text is the language reference that comes with Python.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--output", default="fine-tuned", help="the folder in which rank 0 saves the model")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4, help="rows for each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--held-out", type=int, default=32, help="rows kept for evaluation, from the end of the text")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.held_out, args.length - 1) < 1:
        parser.error("--steps, --batch-size and --held-out must be at least 1, and --length at least 2")

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Some topics have the same text, which must not be in both the training rows and the held-out ones.
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(args.length) if len(row) == args.length]
    if len(rows) <= args.held_out:
        parser.error(f"the text has only {len(rows)} rows; give a longer one, or lower --held-out or --length")

    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            args.output,
            max_steps=args.steps,
            learning_rate=args.lr,
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=rows[: -args.held_out],
        eval_dataset=rows[-args.held_out :],
        data_collator=default_data_collator,  # The rows need no padding, for which GPT-2 has no token.
        processing_class=tokenizer,
    )
    before = math.exp(trainer.evaluate()["eval_loss"])
    trainer.train()
    after = math.exp(trainer.evaluate()["eval_loss"])
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"held-out perplexity on {trainer.args.world_size} ranks: {before:.1f} before, {after:.1f} after")


if __name__ == "__main__":
    main()
