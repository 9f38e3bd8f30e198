"""Weights files: safetensors, with everything needed to run the model in the header. Loading one runs no code."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.front_calibration import FrontCalibration
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.registry import BUNDLED_BACKBONES, find_backbone

FORMAT_VERSION = 3
"""2 adds the refiner, and 3 the cascade and the front calibration. A file gets the lowest version that holds it."""
WORKDIR_FILE = "weights.safetensors"
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
_HEADER_KEY = "ossd_jax"


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A trained model: its configuration, variables and inference settings."""

    config: ModelConfig
    variables: dict[str, Any]
    """Flax variables, as NumPy arrays."""
    score_threshold: float = 0.5
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Metadata of the training run."""
    typical_widths: tuple[float, ...] = ()
    """The median width of each class in metres, from which an image's gsd is estimated."""
    refiner: "Weights | None" = None
    """The second stage, which refines each box on an RoI crop."""
    cascade: CascadeConfig = dataclasses.field(default_factory=CascadeConfig)
    """How these weights, if they are a refiner's, are joined to the first stage."""
    front_calibration: FrontCalibration = ()

    @property
    def network_variables(self) -> dict[str, Any]:
        """The trained variables, without the activation ranges for int8 engines or Tang's direction classifier."""
        return {name: tree for name, tree in self.variables.items() if name not in ("peaks", "classifier")}

    def compute_checksum(self) -> str:
        """Returns a hash of the arrays and the architecture that they must fit, since safetensors has no checksum."""
        config = self.config
        digest = hashlib.sha256(json.dumps([config.backbone, config.widths, config.depths, config.channels]).encode())
        for name, array in sorted(flatten_tree(self.variables).items()):
            digest.update(name.encode() + np.asarray(array).tobytes())
        return digest.hexdigest()

    def build_header(self) -> dict[str, Any]:
        """Returns the JSON metadata of the weights file, which also keys every cache of the model's results."""
        header: dict[str, Any] = {
            "format_version": 1,
            "model": dataclasses.asdict(self.config),
            "score_threshold": self.score_threshold,
            "typical_widths": self.typical_widths,
            "training": self.training,
            "checksum": self.compute_checksum(),
        }
        backbone = None if self.config.backbone in BUNDLED_BACKBONES else find_backbone(self.config.backbone)
        if backbone:
            from ossd_jax.models.network import compute_backbone_fingerprint  # Imports JAX.

            header["backbone_fingerprint"] = compute_backbone_fingerprint(self.config, backbone)
        if self.refiner:
            refiner_header = self.refiner.build_header()
            header |= {"refiner": refiner_header, "format_version": max(2, refiner_header["format_version"])}
        if self.cascade != CascadeConfig():
            header |= {"cascade": dataclasses.asdict(self.cascade), "format_version": 3}
        if self.front_calibration:
            header |= {"front_calibration": self.front_calibration, "format_version": 3}
        return header


def flatten_tree(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens the nested dicts of `tree` to keys like params/head0/bias, each after `prefix`.

    Flax has this function too, but takes a second to import.
    """
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten_tree(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return flat


def unflatten_tree(flat: dict[str, Any]) -> dict[str, Any]:
    """Restores nested dicts from `flat`, a result of `flatten_tree`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def save_weights(weights: Weights, path: Path) -> None:
    """Writes `weights` to `path` atomically."""
    variables = weights.variables | ({"refiner": weights.refiner.variables} if weights.refiner else {})
    arrays = {name: np.array(array, order="C") for name, array in flatten_tree(variables).items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(weights.build_header())}))


def _resolve_weights_path(name_or_path: str | Path) -> Path:
    bundled_paths = {path.stem: path for path in BUNDLED_WEIGHTS_DIRECTORY.glob("*.safetensors")}
    path = bundled_paths.get(name_or_path, Path(name_or_path)) if isinstance(name_or_path, str) else name_or_path
    path = path / WORKDIR_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: no such weights file; the bundled models are: {', '.join(sorted(bundled_paths))}")
    return path


def _deserialize_weights(path: Path, header: dict[str, Any], variables: dict[str, Any]) -> Weights:
    refiner = _deserialize_weights(path, header["refiner"], variables.pop("refiner")) if "refiner" in header else None
    weights = Weights(
        ModelConfig.from_dict(header["model"]),
        variables,
        score_threshold=float(header["score_threshold"]),
        training=dict(header["training"]),
        typical_widths=tuple(map(float, header["typical_widths"])),
        refiner=refiner,
        cascade=CascadeConfig.from_dict(header.get("cascade", {})),
        front_calibration=tuple((scale, exponent) for scale, exponent in header.get("front_calibration", ())),
    )
    if weights.compute_checksum() != header["checksum"]:
        raise InputError(f"{path}: corrupt; its contents do not match its checksum")
    return weights


def load_weights(name_or_path: str | Path) -> Weights:
    """Loads `name_or_path`: the name of a bundled model, a weights file, or the workdir of a finished run."""
    path = _resolve_weights_path(name_or_path)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            version = header["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(f"{path}: weights format {version} is newer than this release reads; upgrade ossd-jax")
            variables = unflatten_tree({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        return _deserialize_weights(path, header, variables)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path}: corrupt, or not an ossd-jax weights file") from None
