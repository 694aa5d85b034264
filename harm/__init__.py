"""The promise never to harm a job, as a check: see docs/reliability.md."""
