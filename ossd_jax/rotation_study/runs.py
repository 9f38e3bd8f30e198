"""The study's settings and runs: each rotation representation of each motion, under each training regime."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.geometry.angles import Bins, CosSin, PositiveAngle
from ossd_jax.rotation_study.rotations import AboutZ, EulerAngles, Quaternion, RotationEncoding, SixD
from ossd_jax.training.optimizers import OptimizerConfig

REPRESENTATIONS = {"z": ("angle", "cos_sin", "bins", "codebook"), "so3": ("euler", "quaternion", "six_d", "codebook")}
REGIMES = ("rotation", "class", "both", "rotation_then_class")
NO_ROTATION = "none"


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """The settings that all runs share."""

    epochs: int = 50
    save_every: int = 10
    """Epochs between saved and measured weights."""
    batch_size: int = 64
    bins: int = 36
    width: int = 64
    """Channels of ResNet-18's first stage."""
    pretrained: bool = False
    mixed_precision: bool | None = None
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: OptimizerConfig("adam", 1e-3, weight_decay=0.0, warmup_steps=50)
    )

    def __post_init__(self) -> None:
        for name in ("epochs", "save_every", "batch_size", "bins", "width"):
            if getattr(self, name) < 1:
                raise InputError(f"study.{name} must be at least 1, got {getattr(self, name)}")
        if self.pretrained and self.width != 64:
            raise InputError(f"study.width must be 64 with study.pretrained, got {self.width}")

    @property
    def saved_epochs(self) -> list[int]:
        """The epochs after which weights are saved and measured, including 0 and the last."""
        return [*range(0, self.epochs, self.save_every), self.epochs]


class RunSpec(NamedTuple):
    """One training run. `motion` is the rotation group: `z` for rotations about one axis, or `so3`."""

    motion: str
    representation: str
    regime: str
    seed: int

    @property
    def name(self) -> str:
        """The name of the run's directory."""
        return f"{self.motion}-{self.representation}-{self.regime}-seed{self.seed}"

    @property
    def learns_rotation(self) -> bool:
        """Whether the run trains the rotation head."""
        return self.regime in ("rotation", "both")

    @property
    def learns_class(self) -> bool:
        """Whether the run trains the class head."""
        return self.regime != "rotation"

    @property
    def parent(self) -> "RunSpec | None":
        """The run whose final weights initialize this one, if any."""
        return self._replace(regime="rotation") if self.regime == "rotation_then_class" else None


def _check_choices(key: str, values: Sequence[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise InputError(f"{key} must contain only {', '.join(choices)}, got {value!r}")


def plan_runs(
    motion: str, *, representations: Sequence[str], regimes: Sequence[str], seeds: Sequence[int]
) -> list[RunSpec]:
    """Returns a run of `motion` for each combination of `representations`, `regimes` and `seeds`.

    Each run appears once, after its parent. The regime `class` has no representation, so it runs once per seed.
    """
    _check_choices(f"{motion}.representations", representations, REPRESENTATIONS[motion])
    _check_choices(f"{motion}.regimes", regimes, REGIMES)
    if not seeds or min(seeds) < 0:
        raise InputError(f"seeds must be one or more non-negative integers, got {seeds}")
    runs = []
    for seed, regime, representation in itertools.product(seeds, regimes, representations):
        run = RunSpec(motion, NO_ROTATION if regime == "class" else representation, regime, seed)
        if run.parent:
            runs.append(run.parent)
        runs.append(run)
    return list(dict.fromkeys(runs))


def create_rotation_encoding(representation: str, config: StudyConfig) -> RotationEncoding:
    """Returns the encoding of `representation`, with `config.bins` for `bins`. `codebook` has no encoding."""
    return {
        "angle": AboutZ(PositiveAngle()),
        "cos_sin": AboutZ(CosSin()),
        "bins": AboutZ(Bins(config.bins)),
        "euler": EulerAngles(),
        "quaternion": Quaternion(),
        "six_d": SixD(),
    }[representation]
