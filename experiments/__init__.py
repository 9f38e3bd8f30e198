"""Command-line entry points. `ossd VERB` runs `python -m experiments.VERB`."""
