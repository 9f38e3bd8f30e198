"""Looks up a dataset builder by name."""

import tensorflow_datasets as tfds

from ossd_datasets import DlrMunich, SyntheticScenes, Vedai
from ossd_jax.errors import InputError


def create_builder(name: str, data_dir: str | None = None) -> tfds.core.DatasetBuilder:
    """Returns the builder `name`, given as NAME or NAME/CONFIG, that prepares into `data_dir`.

    Only the builders that take no argument are available.
    """
    builder_classes = {builder.name: builder for builder in (DlrMunich, SyntheticScenes, Vedai)}
    dataset_name, _, config_name = name.partition("/")
    if dataset_name not in builder_classes:
        raise InputError(f"no dataset {dataset_name!r}; choose from {', '.join(builder_classes)}")
    builder_class = builder_classes[dataset_name]
    config_names = list(builder_class.builder_configs)
    if config_name and config_name not in config_names:
        listed_names = [*config_names[:4], "..."] if len(config_names) > 4 else config_names
        raise InputError(f"{dataset_name} has no config {config_name!r}; it has {', '.join(listed_names)}")
    return builder_class(config=config_name or None, data_dir=data_dir)
