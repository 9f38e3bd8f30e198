"""The architecture and decoding settings of a detector."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from ossd_jax.errors import InputError
from ossd_jax.geometry.angles import ANGLE_ENCODINGS, AngleEncoding
from ossd_jax.models.registry import INPUT_MULTIPLE, get_backbone

_CHOICES = {
    "priors": ("single", "ssd_cells", "ssd_scales"),
    "heading": tuple(ANGLE_ENCODINGS),
    "scoring": ("sigmoid", "softmax"),
}
# Below this size, the last of the six feature maps is empty.
_MIN_VGG_INPUT_SIZE = 257


def convert_lists_to_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns JSON-style `values` with tuples in place of lists, as the fields of a hashable config."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Stored in every weights file. The defaults describe `fast`."""

    class_names: tuple[str, ...] = ("small_vehicle", "large_vehicle")
    backbone: str = "compact"
    """A name given to `register_backbone`. `closeup` is the refiner's, which takes RoI crops and not whole images."""
    widths: tuple[int, ...] = (32, 64, 96, 128)
    """Channels of each stage: for `vgg16` from stride 1, and for `compact` and `closeup` from stride 4."""
    depths: tuple[int, ...] = (1, 1, 2, 1)
    """Convolutions in each stage; for `compact` and `closeup`, the residual ones."""
    head_kernel: int = 1
    priors: str = "single"
    """See `models.priors.generate_prior_boxes`."""
    prior_scaling: tuple[float, ...] = (1.0, 1.0)
    """The divisors of the centre offsets and of the log-size offsets."""
    heading: str = "axis_front"
    scoring: str = "sigmoid"
    """`sigmoid`: an objectness logit. `softmax`: a background logit that competes with the classes."""
    gsd: float | None = 0.2
    """Metres per pixel to which images are resampled."""
    input_size: int | None = None
    """Instead of `gsd`: the size of the square to which image blocks are resized, or the width of an RoI crop."""
    nms_threshold: float = 0.15

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"model.{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if (self.gsd is None) == (self.input_size is None):
            raise InputError(
                f"exactly one of model.gsd and model.input_size must be set, got {self.gsd} and {self.input_size}"
            )
        if len(self.widths) != len(self.depths) or len(self.widths) < 2:
            raise InputError(
                "model.widths and model.depths must have the same length, of at least 2, "
                f"got {self.widths} and {self.depths}"
            )
        input_size = self.input_size or 0
        if self.backbone == "vgg16" and len(self.widths) != 5:
            raise InputError(f"model.widths must have 5 values for vgg16, got {self.widths}")
        if self.backbone == "vgg16" and input_size < _MIN_VGG_INPUT_SIZE:
            raise InputError(
                f"model.input_size must be at least {_MIN_VGG_INPUT_SIZE} for vgg16, got {self.input_size}"
            )
        if self.backbone == "closeup" and (input_size < 8 or input_size % 8):
            raise InputError(f"refiner.size must be a positive multiple of 8, got {self.input_size}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Creates a config from JSON-style `values`, converting lists to tuples."""
        return cls(**convert_lists_to_tuples(values))

    @property
    def angle_encoding(self) -> AngleEncoding:
        """The encoding that `heading` names."""
        return ANGLE_ENCODINGS[self.heading]

    @property
    def input_shape(self) -> tuple[int, int] | None:
        """The height and width of the network's input, or None if it is variable."""
        if self.input_size is None:
            return None
        height = self.input_size // 2 if self.backbone == "closeup" else self.input_size
        return height, self.input_size

    @property
    def coarsest_stride(self) -> int:
        """The height and width of a variable input must be multiples of this."""
        return int(2 ** (len(self.widths) + 1)) if self.backbone == "compact" else INPUT_MULTIPLE

    @property
    def has_single_grid(self) -> bool:
        """Whether the priors form one grid over a tile, with one prior in each cell."""
        return self.priors == "single" and len(get_backbone(self.backbone).strides) == 1

    @property
    def objectness_index(self) -> int:
        """The output channel of the objectness logit, or of the background logit with `softmax` scoring."""
        return 4 + self.angle_encoding.size

    @property
    def channels(self) -> int:
        """Outputs per prior: four box offsets, the heading, the objectness logit and the class logits."""
        return self.objectness_index + 1 + len(self.class_names)
