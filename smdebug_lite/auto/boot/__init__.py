"""What `run` puts on a script's PYTHONPATH. Any module here would hide one of the script's."""
