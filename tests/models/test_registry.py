import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from ossd_jax.errors import InputError
from ossd_jax.inference.engines.factory import create_engine
from ossd_jax.inference.export.errors import UnsupportedOperationError
from ossd_jax.inference.export.models import export_detector, export_network
from ossd_jax.inference.weights import Weights, load_weights, save_weights
from ossd_jax.models import registry
from ossd_jax.models.backbones.compact import upsample_nearest
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.models.registry import register_backbone

CONFIG = ModelConfig(backbone="own", widths=(4, 4), depths=(1, 1))
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 64, 96, 3), np.uint8)
BACKBONE_SOURCE = """
import flax.linen as nn
from ossd_jax.models.registry import register_backbone

class Own(nn.Module):
    @nn.compact
    def __call__(self, images, *, train):
        return [nn.Conv(4, (8, 8), strides=8)(images / 255)]

register_backbone("own", Own)
"""


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_BACKBONES", dict(registry._BACKBONES))


def create_weights(compute_maps, strides=(8,)):
    """Registers a patch embedding followed by `compute_maps`, and returns random weights for it."""

    class Own(nn.Module):
        widths: tuple[int, ...]

        @nn.compact
        def __call__(self, images, *, train):
            return compute_maps(nn.Conv(self.widths[0], (8, 8), strides=8)(images / 255))

    register_backbone("own", Own, strides=strides)
    shapes = jax.eval_shape(Network(CONFIG).init, jax.random.key(0), IMAGES)
    rng = np.random.default_rng(0)
    return Weights(CONFIG, jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes))


def run_engine(weights, name):
    return np.array(list(create_engine(weights, name)(IMAGES)))


def test_openvino_matches_jax_on_common_layers_and_two_feature_maps():
    def compute_maps(x):
        x = nn.Conv(4, (3, 3), feature_group_count=4)(nn.leaky_relu(x))
        x = nn.gelu(nn.Dense(6)(nn.LayerNorm()(x)))
        coarse = nn.silu(nn.avg_pool(x, (3, 3), (2, 2), "SAME"))
        return [jnp.concat([nn.gelu(x, approximate=False), upsample_nearest(coarse)], axis=-1), coarse]

    weights = create_weights(compute_maps, strides=(8, 16))
    expected = run_engine(weights, "jax")
    assert expected.shape[1] == len(generate_prior_boxes(CONFIG, 64, 96)) == 8 * 12 + 4 * 6
    session = onnxruntime.InferenceSession(export_network(weights, kernel_bits=None).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"images": IMAGES})[0], expected, atol=1e-3)
    np.testing.assert_allclose(run_engine(weights, "openvino"), expected, atol=0.1)  # It may use bfloat16.


@pytest.mark.parametrize("engine", ["jax", "openvino"])
def test_engines_follow_a_changed_backbone(engine):
    original = run_engine(create_weights(lambda x: [x]), engine)
    changed = run_engine(create_weights(lambda x: [x + 5]), engine)
    assert np.abs(changed - original).mean() > 0.5


def test_size_dependent_backbone_exports_only_at_a_fixed_size():
    weights = create_weights(lambda x: [x - x.mean(axis=(1, 2), keepdims=True)])
    with pytest.raises(UnsupportedOperationError, match="any shape"):
        export_network(weights, kernel_bits=None)
    session = onnxruntime.InferenceSession(export_detector(weights, 64).SerializeToString())
    logits = jax.jit(Network(CONFIG).apply)(weights.variables, IMAGES[:, :, :64])[..., CONFIG.objectness_index]
    (scores,) = session.run(["scores"], {"images": IMAGES[:, :, :64]})
    np.testing.assert_allclose(scores, jax.nn.sigmoid(logits), atol=1e-4)


def test_export_names_an_unsupported_operation():
    with pytest.raises(UnsupportedOperationError, match="sort"):
        export_detector(create_weights(lambda x: [jnp.sort(x)]), 64)


def test_weights_load_without_their_backbone_and_run_only_with_the_named_file(tmp_path, monkeypatch):
    weights = create_weights(lambda x: [x])
    expected = run_engine(weights, "openvino")
    save_weights(weights, tmp_path / "own.safetensors")
    del registry._BACKBONES["own"]
    weights = load_weights(tmp_path / "own.safetensors")
    with pytest.raises(InputError, match="set OSSD_BACKBONES"):
        run_engine(weights, "openvino")

    (tmp_path / "own.py").write_text(BACKBONE_SOURCE)
    monkeypatch.setenv("OSSD_BACKBONES", str(tmp_path / "own.py"))
    np.testing.assert_array_equal(run_engine(weights, "openvino"), expected)


def test_network_rejects_weights_of_another_module():
    weights = create_weights(lambda x: [x])
    create_weights(lambda x: [nn.Dense(4)(x)])
    with pytest.raises(InputError, match="weights do not fit the backbone 'own'"):
        run_engine(weights, "jax")


def test_network_rejects_feature_maps_at_other_strides():
    with pytest.raises(InputError, match=r"sizes \[\(4, 6\)\], got \[\(8, 12\)\]"):
        create_weights(lambda x: [x], strides=(16,))


@pytest.mark.parametrize(("name", "strides"), [("compact", (8,)), ("own", (64,)), ("own", ())])
def test_register_backbone_rejects_bundled_names_and_invalid_strides(name, strides):
    with pytest.raises(InputError):
        register_backbone(name, nn.Module, strides=strides)
