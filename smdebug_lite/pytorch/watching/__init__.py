"""The adapter behind `watch` for PyTorch."""
