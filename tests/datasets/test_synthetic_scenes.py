import pickle

import numpy as np

from ossd_datasets.loaders import get_class_names, read_records
from ossd_datasets.synthetic_scenes import SyntheticScenes
from ossd_jax.scenes import CLASS_NAMES, draw_scene


def test_read_records_returns_the_generated_scenes(tmp_path):
    builder = SyntheticScenes(scenes=3, size=192, gsd=0.3, seed=5, data_dir=tmp_path)
    builder.download_and_prepare()
    train, test = (read_records(builder, split, [0, 1]) for split in ("train", "test"))
    assert (len(train), len(test), tuple(get_class_names(builder))) == (3, 1, CLASS_NAMES)
    assert len({record.load().image.tobytes() for record in train + test}) == 4
    image, labels = draw_scene((5, 0, 2, 1), size=(192, 192), gsd=0.3)
    np.testing.assert_array_equal(train[2].load().image, image)
    np.testing.assert_allclose(train[2].labels.boxes, labels.boxes, atol=1e-4)
    np.testing.assert_array_equal(train[2].labels.ignore, labels.ignore)
    assert len(labels) and train[2].gsd == np.float32(0.3)


def test_each_option_changes_the_data_directory(tmp_path):
    options = [{}, {"scenes": 2}, {"size": 64}, {"gsd": 0.1}, {"seed": 1}]
    builders = [SyntheticScenes(data_dir=tmp_path, **option) for option in options]
    assert len({pickle.loads(pickle.dumps(builder)).data_dir for builder in builders}) == len(options)
