"""Optimizers and their learning-rate schedule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from ossd_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The `optimizer.*` keys of a training config."""

    name: str = "muon"
    learning_rate: float = 6e-3
    weight_decay: float = 0.02
    warmup_steps: int = 200
    decay_share: float = 0.6
    """The final fraction of the run, over which the learning rate decays linearly to zero."""
    clip_norm: float = 10.0


def create_learning_rate_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Returns the warmup-stable-decay schedule of `config` for a run of `steps`.

    A run that has not reached the decay can be extended without changing the rate of its earlier steps.
    """

    def compute_learning_rate(step: Any) -> jax.Array:
        warmup_factor = (step + 1) / max(config.warmup_steps, 1)
        decay_factor = (steps - step) / max(config.decay_share * steps, 1)
        return config.learning_rate * jnp.minimum(1, jnp.minimum(warmup_factor, decay_factor))

    return compute_learning_rate


def _select_muon_kernels(params: Any) -> Any:
    """Muon suits the hidden layers. Biases, norms and the heads, whose rows differ in scale, take Adam."""

    def get_dimension_numbers(path: tuple[Any, ...], value: Any) -> optax.contrib.MuonDimensionNumbers | None:
        if path[-1] != "kernel" or path[0].startswith("head") or not hasattr(value, "ndim"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(value.ndim - 1)), value.ndim - 1)

    return traverse_util.path_aware_map(get_dimension_numbers, params)


def create_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """Returns the optimizer of `config`, with gradient clipping, for a run of `steps`."""
    schedule = create_learning_rate_schedule(config, steps)
    if config.name == "muon":
        optimizer = optax.contrib.muon(
            schedule, weight_decay=config.weight_decay, muon_weight_dimension_numbers=_select_muon_kernels
        )
    elif config.name == "adam":
        optimizer = optax.adamw(schedule, weight_decay=config.weight_decay)
    elif config.name == "sgd":
        optimizer = optax.chain(optax.add_decayed_weights(config.weight_decay), optax.sgd(schedule, momentum=0.9))
    else:
        raise InputError(f"optimizer.name must be one of muon, adam, sgd, got {config.name!r}")
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
