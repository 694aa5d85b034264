"""What to save on this step, and handing it to the writer. Knows no framework."""
