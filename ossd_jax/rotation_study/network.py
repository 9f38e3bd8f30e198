"""The study's network and its losses (Konen, section III-B)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, UInt8

from ossd_jax.models.backbones.resnet import ResNet18, load_imagenet_variables
from ossd_jax.models.layers.convolution import resolve_mixed_precision
from ossd_jax.models.network import Variables
from ossd_jax.rotation_study.runs import NO_ROTATION, RunSpec, StudyConfig, create_rotation_encoding
from ossd_jax.training.step import Batch, Losses

_HIDDEN_SIZE = 256
_EMBEDDING_SIZE = 128
_RECONSTRUCTION_SHAPE = (32, 32, 3)

type Outputs = dict[str, Float[Array, "batch ..."]]


class RotationNetwork(nn.Module):
    """Maps RGB images to the outputs `hidden`, `class` and `rotation`."""

    class_count: int
    rotation_size: int
    """The size of the `rotation` output. If it is 0, there is no such output."""
    has_decoder: bool = False
    """Whether training also outputs `reconstruction`, the image decoded from `rotation`."""
    width: int = 64
    mixed_precision: bool = False

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool = False) -> Outputs:
        backbone = ResNet18(self.width, mixed_precision=self.mixed_precision, name="backbone")
        pooled_features = backbone(images, train=train)[-1].mean(axis=(1, 2))
        hidden = nn.relu(nn.Dense(_HIDDEN_SIZE, name="hidden")(pooled_features))
        outputs = {"hidden": hidden, "class": nn.Dense(self.class_count, name="head_class")(hidden)}
        if self.rotation_size:
            outputs["rotation"] = nn.Dense(self.rotation_size, name="head_rotation")(hidden)
        if self.has_decoder and (train or self.is_initializing()):
            x = nn.relu(nn.Dense(2 * _HIDDEN_SIZE, name="decoder")(outputs["rotation"]))
            outputs["reconstruction"] = nn.DenseGeneral(_RECONSTRUCTION_SHAPE, name="head_pixels")(x)
        return outputs


def create_network(run: RunSpec, config: StudyConfig, *, class_count: int) -> RotationNetwork:
    """Creates the network for `run.representation`, with `config.width` and `class_count` class logits."""
    if run.representation == "codebook":
        rotation_size = _EMBEDDING_SIZE
    elif run.representation == NO_ROTATION:
        rotation_size = 0
    else:
        rotation_size = create_rotation_encoding(run.representation, config).size
    return RotationNetwork(
        class_count=class_count,
        rotation_size=rotation_size,
        has_decoder=run.representation == "codebook",
        width=config.width,
        mixed_precision=resolve_mixed_precision(config.mixed_precision),
    )


@functools.partial(jax.jit, static_argnums=0)
def _init_random_variables(network: RotationNetwork, seed: int) -> Variables:
    # With this many layers, the default generator takes many times longer to compile.
    return dict(network.init(jax.random.key(seed, impl="rbg"), jnp.zeros((1, 32, 32, 3), jnp.uint8)))


def init_variables(network: RotationNetwork, seed: int, *, pretrained: bool) -> Variables:
    """Initializes `network` from `seed`, with an ImageNet backbone if `pretrained`.

    Networks with the same `seed` get the same weights in every layer that they have in common.
    """
    variables: Variables = jax.device_get(_init_random_variables(network, seed))
    if pretrained:
        for collection, backbone_variables in load_imagenet_variables().items():
            variables[collection]["backbone"] = backbone_variables
    return variables


def _compute_rotation_loss(
    outputs: Outputs, batch: Batch, *, representation: str, config: StudyConfig
) -> Float[Array, ""]:
    if representation == "codebook":
        # An autoencoder, which sees no rotation label: the embedding must encode the pose to reconstruct the image.
        reconstruction = outputs["reconstruction"]
        target = jax.image.resize(batch["image"] / 64 - 2, reconstruction.shape, "linear")
        return optax.squared_error(reconstruction, target).mean()
    target = create_rotation_encoding(representation, config).encode(batch["rotation"])
    compute_loss = optax.softmax_cross_entropy if representation == "bins" else optax.squared_error
    return compute_loss(outputs["rotation"], target).mean()


def compute_study_losses(outputs: Outputs, batch: Batch, *, run: RunSpec, config: StudyConfig) -> Losses:
    """Returns the equally weighted losses of `outputs` on `batch` that `run.regime` trains under `config`."""
    losses = {}
    if run.learns_rotation:
        losses["rotation"] = _compute_rotation_loss(outputs, batch, representation=run.representation, config=config)
    if run.learns_class:
        losses["class"] = optax.softmax_cross_entropy_with_integer_labels(outputs["class"], batch["label"]).mean()
    return losses
