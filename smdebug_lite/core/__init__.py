"""Plain values: modes, schedules, reductions, collections, settings. No files, no threads."""
