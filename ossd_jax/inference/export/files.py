"""Writes a model's ONNX files."""

from pathlib import Path
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.inference.export.end_to_end import export_end_to_end
from ossd_jax.inference.export.models import export_detector, export_refiner
from ossd_jax.inference.weights import load_weights
from ossd_jax.models.config import ModelConfig

_DEFAULT_TILE_SIZE = 1024


class ExportResult(NamedTuple):
    """What `write_onnx_files` wrote."""

    path: Path
    tile_size: int
    refiner_path: Path | None


def _resolve_tile_size(config: ModelConfig, size: int | None) -> int:
    tile_size = size or config.input_size or _DEFAULT_TILE_SIZE
    if config.input_size and tile_size != config.input_size:
        raise InputError(f"--size must be {config.input_size} for this model, got {tile_size}")
    if not config.input_size and tile_size % config.coarsest_stride:
        raise InputError(f"--size must be a multiple of {config.coarsest_stride} for this model, got {tile_size}")
    return tile_size


def write_onnx_files(
    name_or_path: str | Path,
    output: Path,
    *,
    size: int | None = None,
    nms: bool = False,
    min_score: float | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Exports a model to `output`, and without `nms` its refiner, if it has one, to a `.refiner.onnx` file.

    Args:
        name_or_path: A bundled model, a weights file or a training workdir.
        output: The `.onnx` file to write.
        size: The height and width of the input. None selects the model's fixed input size, or else 1024.
        nms: Whether to export one graph that returns the final detections of a tile.
        min_score: With `nms`, the lowest score to keep. None selects the model's threshold.
        overwrite: Whether to replace files that an earlier export did not write.
    """
    weights = load_weights(name_or_path)
    if output.suffix.lower() != ".onnx":
        raise InputError(f"--output must end in .onnx, got {output}")
    if min_score is not None and not nms:
        raise InputError("--min_score requires --nms")
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"--min_score must be from 0 to 1, got {min_score:g}")
    tile_size = _resolve_tile_size(weights.config, size)
    refiner = None if nms else weights.refiner
    refiner_path = output.with_suffix(".refiner.onnx")
    targets = [output, refiner_path] if refiner else [output]
    policy = OutputPolicy("export", inputs=[Path(name_or_path)], overwrite=overwrite)
    policy.check(targets, stale=[refiner_path])

    if nms:
        models = {output: export_end_to_end(weights, tile_size, min_score=min_score)}
    else:
        models = {output: export_detector(weights, tile_size)}
    if refiner:
        models[refiner_path] = export_refiner(refiner)
    with policy.protect(targets, stale=[refiner_path]):
        for path, model in models.items():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(model.SerializeToString())
    return ExportResult(output, tile_size, refiner_path if refiner else None)
