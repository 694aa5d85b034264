"""`watch` as a trainer's callback. See docs/trainers.md.

`huggingface`, `lightning` and `pytorch_lightning` each hold a `WatchCallback`, and only they import
their trainer.
"""
