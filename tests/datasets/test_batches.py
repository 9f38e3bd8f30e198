import numpy as np
import pytest

from ossd_datasets import SyntheticScenes
from ossd_datasets.batches import load_batches
from ossd_jax.errors import InputError
from ossd_jax.training.augment import AugmentConfig


def test_load_batches_pads_labels_and_resumes(tmp_path, caplog):
    builder = SyntheticScenes(scenes=2, size=256, data_dir=tmp_path)
    with pytest.raises(InputError, match="not prepared"):
        load_batches(builder, batch_size=3)
    builder.download_and_prepare()
    assert "custom data configuration" not in caplog.text
    with pytest.raises(InputError, match="split='typo'"):
        load_batches(builder, "typo", batch_size=3)

    options = {"batch_size": 3, "augment": AugmentConfig(crop_size=96, max_labels=40)}
    batches = load_batches(builder, **options)
    first, second = next(batches), next(batches)
    assert first["image"].shape == (3, 96, 96, 3) and first["boxes"].shape == (3, 40, 5)
    assert first["valid"].any() and (first["boxes"][first["valid"], 2] > 0).all()
    assert not first["valid"].all() and not first["boxes"][~first["valid"]].any()
    np.testing.assert_equal(next(load_batches(builder, start_step=1, **options)), second)
