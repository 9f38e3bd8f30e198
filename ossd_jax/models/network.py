"""The detector network: a backbone, and a convolutional detection head on each of its feature maps."""

import dataclasses
import functools
import hashlib
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from ossd_jax.errors import InputError
from ossd_jax.models.backbones import FeatureMap
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.priors import count_priors_per_cell
from ossd_jax.models.registry import BackboneSpec, get_backbone

type Variables = dict[str, Any]

_VARIABLE_MISMATCH_ERRORS = (
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeParamShapeError,
    flax.errors.ScopeVariableNotFoundError,
)
# Nearly every prior is background. An initial score of 1% keeps their loss from dominating the first steps.
_INITIAL_OBJECTNESS_LOGIT = -4.6


def _create_head_bias(config: ModelConfig) -> Float[Array, " features"]:
    bias = np.zeros((count_priors_per_cell(config), config.channels), np.float32)
    is_background_logit = config.scoring == "softmax"
    bias[:, config.objectness_index] = -_INITIAL_OBJECTNESS_LOGIT if is_background_logit else _INITIAL_OBJECTNESS_LOGIT
    return jnp.asarray(bias.ravel())


def create_backbone(config: ModelConfig, *, mixed_precision: bool = False) -> Any:
    """Creates the module of `config.backbone`, with the settings that it declares among those and `mixed_precision`."""
    module_class = get_backbone(config.backbone).import_module_class()
    field_names = {field.name for field in dataclasses.fields(module_class)}
    settings = {"widths": config.widths, "depths": config.depths, "mixed_precision": mixed_precision}
    return module_class(**{name: value for name, value in settings.items() if name in field_names}, name="backbone")


def _check_feature_maps(feature_maps: list[FeatureMap], config: ModelConfig, *, height: int, width: int) -> None:
    """Raises `InputError` unless the maps have the registered strides, on which the positions of the priors depend."""
    strides = get_backbone(config.backbone).strides
    expected_sizes = [(-(-height // stride), -(-width // stride)) for stride in strides]
    sizes = [feature_map.shape[1:-1] for feature_map in feature_maps]
    if strides and sizes != expected_sizes:
        raise InputError(
            f"the backbone {config.backbone!r} has strides={strides}, so for a {height} x {width} input it must "
            f"return a list of feature maps of sizes {expected_sizes}, got {sizes}"
        )


class Network(nn.Module):
    """Maps RGB images to raw outputs for each prior, which `box_coder` decodes."""

    config: ModelConfig
    mixed: bool = False
    """Whether the backbone multiplies in bfloat16. The heads, which regress the boxes, always use float32."""

    @nn.compact
    def __call__(
        self, images: UInt8[Array, "batch height width 3"], *, train: bool = False
    ) -> Float[Array, "batch priors channels"]:
        config = self.config
        try:
            return self._apply_layers(images, train=train)
        except _VARIABLE_MISMATCH_ERRORS as error:
            reason = str(error).partition(" (http")[0]
            raise InputError(
                f"the weights do not fit the backbone {config.backbone!r} as registered: {reason}"
            ) from None

    def _apply_layers(
        self, images: UInt8[Array, "batch height width 3"], *, train: bool
    ) -> Float[Array, "batch priors channels"]:
        config = self.config
        feature_maps = create_backbone(config, mixed_precision=self.mixed)(images, train=train)
        _check_feature_maps(feature_maps, config, height=images.shape[1], width=images.shape[2])
        outputs = []
        for level, feature_map in enumerate(feature_maps):
            head = nn.Conv(
                count_priors_per_cell(config) * config.channels,
                kernel_size=(config.head_kernel,) * 2,
                kernel_init=nn.initializers.normal(0.01),
                bias_init=lambda *_: _create_head_bias(config),
                name=f"head{level}",
            )
            outputs.append(head(feature_map).reshape(len(images), -1, config.channels))
        return jnp.concatenate(outputs, axis=1)


def init_variables(config: ModelConfig, seed: int) -> Variables:
    """Returns the variables of `Network(config)`, randomly initialized from `seed`."""
    image_shape = config.input_shape or (config.coarsest_stride,) * 2
    # With the many layers of VGG or ResNet, the default generator takes five times as long to compile.
    key = jax.random.key(seed, impl=None if config.backbone in ("compact", "closeup") else "rbg")
    return dict(jax.jit(Network(config).init)(key, jnp.zeros((1, *image_shape, 3), jnp.uint8)))


@functools.lru_cache(maxsize=8)
def compute_backbone_fingerprint(config: ModelConfig, backbone: BackboneSpec) -> str:
    """Returns a hash of the program that the network of `config` computes, while `backbone` is registered for it.

    Unlike a hash of the source file, it also covers the modules that the backbone imports, and notebook cells.
    """
    network = Network(config)
    images = jax.ShapeDtypeStruct((1, *(config.input_shape or (128, 128)), 3), np.uint8)
    variables = jax.eval_shape(network.init, jax.random.key(0), images)
    return hashlib.sha256(jax.jit(network.apply).lower(variables, images).as_text().encode()).hexdigest()
