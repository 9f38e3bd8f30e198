"""Training configs. `--config=NAME` loads NAME.py from here."""
