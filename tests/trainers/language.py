"""A tiny language model, text that it can learn, and Hugging Face's Trainer for them."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

WORDS = 32


def gpt2(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **options, bos_token_id=0, eos_token_id=0))


def sentences(count):
    """Each counts upward from some word."""
    rows = (torch.arange(8) + torch.arange(count)[:, None] * 5) % WORDS
    return [{"input_ids": row, "labels": row} for row in rows]


def spoil(layer, call):
    """Have a layer's output be NaN from this training call on, in a replay too."""
    calls = []

    class Spoiled(type(layer)):
        def forward(self, x):
            calls.extend([None] * self.training)
            output = super().forward(x)
            return output * (-output.abs() - 1).log() if len(calls) > call else output

    layer.__class__ = Spoiled


def trainer(*callbacks, model=None, kind=Trainer, rows=20, **arguments):
    """20 rows are 5 batches, and so 3 updates an epoch, of which the last is short."""
    defaults = {
        "output_dir": "checkpoints",
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(
        model=model or gpt2(),
        args=TrainingArguments(**defaults | arguments),
        train_dataset=sentences(rows),
        eval_dataset=sentences(8),
        callbacks=list(callbacks),
    )


def logged(trainer, name):
    """A metric from the trainer's own log, by its global step."""
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}
