"""Each suite's `run` prints a report in Markdown."""
