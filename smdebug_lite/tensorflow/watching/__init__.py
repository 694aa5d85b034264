"""The adapter behind `watch` for Keras."""
