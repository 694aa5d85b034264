"""Training scripts with a known fault or none, and their scoring. See docs/diagnosis.md."""
