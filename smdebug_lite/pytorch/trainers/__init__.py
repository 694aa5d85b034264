"""Asking a trainer what would otherwise be a guess: for its callback of ours, and for `run`."""
