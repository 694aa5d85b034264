"""`watch` and `run`: finding the model, and diagnosing the job as it goes. See docs/run.md."""
