"""Conversion between network outputs and boxes (Tang, Equations 3-7 and 10), on NumPy or JAX arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ossd_jax.geometry.angles import sigmoid
from ossd_jax.geometry.boxes import AnyArray
from ossd_jax.models.config import ModelConfig

if TYPE_CHECKING:
    from jaxtyping import Float, Int

# A box is at most e^5 times the size of its prior, so that an untrained network cannot overflow.
_MAX_LOG_SIZE = 5.0


class HeadOutputs(NamedTuple):
    """The outputs of the detection head for each prior."""

    offsets: Float[AnyArray, "*batch 4"]
    heading: Float[AnyArray, "*batch encoding_size"]
    objectness: Float[AnyArray, "*batch"]
    """The logit of a vehicle of any class."""
    class_logits: Float[AnyArray, "*batch classes"]


def split_outputs(raw: Float[AnyArray, "*batch channels"], config: ModelConfig) -> HeadOutputs:
    """Splits the network output `raw` into the fields that `config` defines.

    A softmax over background and classes equals a sigmoid of `objectness` times a softmax over the classes, so both
    values of `config.scoring` share the code downstream.
    """
    xp = raw.__array_namespace__()
    index = config.objectness_index
    objectness = raw[..., index]
    class_logits = raw[..., index + 1 :]
    if config.scoring == "softmax":
        background_logit = objectness
        max_logit = class_logits.max(axis=-1)
        foreground_logit = max_logit + xp.log(xp.exp(class_logits - max_logit[..., None]).sum(axis=-1))
        objectness = foreground_logit - background_logit
    return HeadOutputs(
        offsets=raw[..., :4], heading=raw[..., 4:index], objectness=objectness, class_logits=class_logits
    )


def encode_offsets(
    boxes: Float[AnyArray, "*batch 5"], priors: Float[AnyArray, "*#batch 4"], config: ModelConfig
) -> Float[AnyArray, "*batch 4"]:
    """Returns the centre and log-size offsets from `priors` to `boxes`, divided by `config.prior_scaling`."""
    xp = boxes.__array_namespace__()
    centre_scale, size_scale = config.prior_scaling
    centre_offsets = (boxes[..., :2] - priors[..., :2]) / priors[..., 2:] / centre_scale
    size_offsets = xp.log(boxes[..., 2:4] / priors[..., 2:]) / size_scale
    return xp.concat([centre_offsets, size_offsets], axis=-1)


def decode_boxes(
    outputs: HeadOutputs, priors: Float[AnyArray, "*#batch 4"], config: ModelConfig
) -> Float[AnyArray, "*batch 5"]:
    """Applies the offsets and headings in `outputs` to `priors`; the inverse of `encode_offsets` for one `config`."""
    xp = outputs.offsets.__array_namespace__()
    centre_scale, size_scale = config.prior_scaling
    centre = outputs.offsets[..., :2] * centre_scale * priors[..., 2:] + priors[..., :2]
    size = xp.exp(xp.minimum(outputs.offsets[..., 2:] * size_scale, _MAX_LOG_SIZE)) * priors[..., 2:]
    angle = config.angle_encoding.decode(outputs.heading)
    return xp.concat([centre, size, angle[..., None]], axis=-1)


def decode_outputs(
    raw: Float[AnyArray, "*batch channels"], priors: Float[AnyArray, "*#batch 4"], config: ModelConfig
) -> tuple[Float[AnyArray, "*batch 5"], Float[AnyArray, "*batch"], Int[AnyArray, "*batch"], Float[AnyArray, "*batch"]]:
    """Decodes the output `raw` of a `config` network to a box, score, class and front score for each of `priors`."""
    outputs = split_outputs(raw, config)
    return (
        decode_boxes(outputs, priors, config),
        sigmoid(outputs.objectness),
        outputs.class_logits.argmax(axis=-1),
        config.angle_encoding.compute_front_score(outputs.heading),
    )
