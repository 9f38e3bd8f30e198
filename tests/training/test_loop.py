import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from ossd_jax.training.checkpoints import Checkpoints
from ossd_jax.training.loop import DivergedError, LoopConfig, run_training_loop
from ossd_jax.training.optimizers import OptimizerConfig, create_learning_rate_schedule
from ossd_jax.training.step import create_train_state, create_train_step


class LinearModel(nn.Module):
    @nn.compact
    def __call__(self, x, *, train=False):
        return nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)(x)


def test_training_loop_stops_on_nan_and_keeps_the_last_finite_checkpoint(tmp_path):
    optimizer = optax.sgd(0.25)
    ones = np.ones((2, 1), np.float32)
    step = create_train_step(LinearModel(), lambda y, batch: {"error": ((y - batch["target"]) ** 2).mean()}, optimizer)

    def create_state():
        return create_train_state(LinearModel().init(jax.random.key(0), ones), optimizer)

    def iterate_batches(start):
        return ({"image": ones, "target": ones * (np.nan if i == 4 else 1)} for i in itertools.count(start))

    with pytest.raises(DivergedError, match="at step 5"):
        run_training_loop(
            create_state(), step, iterate_batches, LoopConfig(steps=20, batch_size=2, checkpoint_every=3), tmp_path
        )
    last_step, state = Checkpoints(tmp_path / "checkpoints").restore(create_state())
    # Each step halves the distance to 1.
    assert (last_step, state.variables["params"]["Dense_0"]["kernel"].item()) == (3, 0.875)


def test_learning_rate_schedule_warms_up_holds_and_decays():
    schedule = create_learning_rate_schedule(OptimizerConfig(learning_rate=2, warmup_steps=10, decay_share=0.5), 100)
    np.testing.assert_allclose([schedule(step) for step in (0, 9, 50, 75, 100)], [0.2, 2, 2, 1, 0], rtol=1e-6)
