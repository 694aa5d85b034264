"""Bytes: the run folder, its file formats and the background writer."""
