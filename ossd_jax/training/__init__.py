"""Trains a detector. `pipeline.train_and_evaluate` is the entry point."""
