"""Fine-tune distilgpt2 with Hugging Face's Trainer, under the flight recorder.

python examples/trainer_distilgpt2.py [--steps 40] [--text FILE] [--out FOLDER]

The model is downloaded from the model hub (350 MB). The text is Python's own language reference,
which comes with the interpreter, unless a file is named.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from smdebug_lite.trainers.huggingface import WatchCallback
from smdebug_lite.trials import create_trial

LENGTH, HELD_OUT = 64, 8


def passages(text: str, tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    """The text in pieces of equal length, shuffled."""
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"])
    count = len(tokens) // LENGTH
    if count < 2 * HELD_OUT:
        raise SystemExit(
            f"The text has {len(tokens)} tokens. Give {2 * HELD_OUT * LENGTH} or more."
        )
    rows = tokens[: count * LENGTH].view(count, LENGTH)[torch.randperm(count)]
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 under the flight recorder.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", help="the run's folder; by default a fresh one in smdebug_runs")
    options = parser.parse_args()

    torch.manual_seed(0)
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    rows = passages(text, AutoTokenizer.from_pretrained(options.model))
    callback = WatchCallback(options.out, stop_on="NonFiniteOrigin")
    with tempfile.TemporaryDirectory() as unused:
        arguments = TrainingArguments(
            unused,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            warmup_steps=5,
            logging_steps=10,
            eval_strategy="steps",
            eval_on_start=True,
            save_strategy="no",
            report_to=[],
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        Trainer(
            AutoModelForCausalLM.from_pretrained(options.model),
            arguments,
            train_dataset=rows[HELD_OUT:],
            eval_dataset=rows[:HELD_OUT],
            callbacks=[callback],
        ).train()

    trial = create_trial(callback.hook.out_dir)
    losses = [point.value.item() for point in trial.tensor("scalar/eval_loss").history()]
    print(f"The evaluation loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    vitals = trial.vitals()
    share = vitals["recorder_seconds"].sum() / vitals["step_seconds"].sum()
    print(f"Recording took {share:.1%} of the time of {len(vitals)} steps.")


if __name__ == "__main__":
    main()
