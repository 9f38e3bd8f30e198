"""The batches and losses of the refiner and the direction classifier. `training.stage` trains both."""

CROPS_PER_IMAGE = 4
"""Crops drawn from each image of a batch. Decoding an image costs far more than a crop does."""
