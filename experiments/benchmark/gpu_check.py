"""Times NMS, detection and the train step on JAX's default device, beside Ultralytics, and prints a table.

Usage: python -m experiments.benchmark.gpu_check [--peers=PYTHON]

It imports no rasterio, OpenVINO, Grain or TFDS. Without an accelerator it runs at toy size.
"""

import concurrent.futures
import functools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from experiments.benchmark.random_boxes import generate_candidates
from experiments.benchmark.timing import (
    TABLE_HEADER,
    BaselineWorkers,
    BenchmarkResult,
    create_timer,
    format_result,
    time_interleaved,
)
from experiments.common import command
from ossd_jax import Detector, rotated_nms
from ossd_jax.errors import InputError
from ossd_jax.geometry.nms import compute_nms_indices
from ossd_jax.inference.weights import load_weights
from ossd_jax.models.layers.convolution import resolve_mixed_precision
from ossd_jax.models.network import init_variables
from ossd_jax.scenes import draw_scene
from ossd_jax.training.augment import AugmentConfig, Example, sample_training_crop
from ossd_jax.training.loop import choose_loader_thread_count
from ossd_jax.training.losses import LossConfig
from ossd_jax.training.optimizers import OptimizerConfig, create_optimizer
from ossd_jax.training.step import Batch, create_detector_step, create_train_state

_GSD = 0.2
_NMS_THRESHOLD = 0.3
_MAX_BASELINE_NMS_BOXES = 10_000
"""The baseline's memory grows with the square of the count."""
_BASELINE_BATCH_SIZE = 16

FLAGS = flags.FlagValues()
flags.DEFINE_string("peers", sys.executable, "The Python that has PyTorch and Ultralytics.", flag_values=FLAGS)


class _Settings(NamedTuple):
    torch_device: str
    rounds: int
    box_counts: tuple[int, ...]
    tile_size: int
    tiles_per_side: tuple[int, ...]
    crop_size: int
    batch_size: int
    step_count: int


_GPU_SETTINGS = _Settings(
    torch_device="cuda",
    rounds=3,
    box_counts=(3000, 10_000, 100_000),
    tile_size=1024,
    tiles_per_side=(1, 8),
    crop_size=160,
    batch_size=128,
    step_count=100,
)
_TOY_SETTINGS = _Settings(
    torch_device="cpu",
    rounds=1,
    box_counts=(300,),
    tile_size=256,
    tiles_per_side=(1,),
    crop_size=64,
    batch_size=2,
    step_count=3,
)


def _time_nms(baselines: BaselineWorkers, settings: _Settings) -> Iterator[BenchmarkResult]:
    for count in settings.box_counts:
        rows = generate_candidates(count, 10, seed=0)
        boxes = jnp.asarray(rows[:, :5])
        scores = jnp.asarray(rows[:, 5])
        timers = {"ossd": create_timer(functools.partial(_run_device_nms, boxes, scores))}
        if count <= _MAX_BASELINE_NMS_BOXES:
            baseline_name = "Ultralytics, approximate"
            request = (baselines.save_array(f"boxes{count}", rows), settings.torch_device, _NMS_THRESHOLD)
            timers["baseline"] = baselines.create_timer("PyTorch", "device_nms", *request)
        else:
            baseline_name = "ossd-jax in NumPy"
            run_host_nms = functools.partial(compute_nms_indices, rows[:, :5], rows[:, 5], _NMS_THRESHOLD)
            timers["baseline"] = create_timer(run_host_nms)
        times = time_interleaved(timers, settings.rounds)
        yield BenchmarkResult(f"rotated_nms, {count:,} boxes", times["ossd"], baseline_name, times["baseline"])


def _run_device_nms(boxes: jax.Array, scores: jax.Array) -> None:
    jax.jit(rotated_nms)(boxes, scores, _NMS_THRESHOLD).block_until_ready()


def _time_detection(baselines: BaselineWorkers, settings: _Settings) -> Iterator[BenchmarkResult]:
    detector = Detector.load(engine="jax")
    tile, _ = draw_scene(3, size=(settings.tile_size, settings.tile_size), gsd=_GSD)
    for side in settings.tiles_per_side:
        image = np.tile(tile, (side, side, 1))
        tiles_path = baselines.save_array(f"tiles{side}", np.stack([tile] * side**2))
        request = (tiles_path, settings.torch_device, _BASELINE_BATCH_SIZE)
        timers = {
            "ossd": create_timer(functools.partial(detector, image, _GSD)),
            "baseline": baselines.create_timer("PyTorch", "device_forward", *request),
        }
        times = time_interleaved(timers, settings.rounds)
        workload = f"Detector, {len(image)} x {len(image)}, {len(detector(image, _GSD)):,} vehicles"
        yield BenchmarkResult(workload, times["ossd"], "yolo26n-obb, upload and forward pass", times["baseline"])


def _load_batch(examples: Sequence[Example], settings: _Settings, seed: int) -> Batch:
    rng = np.random.default_rng(seed)
    augment_config = AugmentConfig(crop_size=settings.crop_size)
    crops = [
        sample_training_crop(examples[index], rng, gsd=_GSD, config=augment_config)
        for index in rng.integers(len(examples), size=settings.batch_size)
    ]
    return {name: np.stack([crop[name] for crop in crops]) for name in crops[0]}


def _iterate_batches(examples: Sequence[Example], settings: _Settings) -> Iterator[Batch]:
    """Yields `step_count` batches of the training augmentation, from as many threads as `ossd train` gives Grain."""
    with concurrent.futures.ThreadPoolExecutor(choose_loader_thread_count()) as executor:
        yield from executor.map(functools.partial(_load_batch, examples, settings), range(settings.step_count))


def _time_training(baselines: BaselineWorkers, settings: _Settings) -> Iterator[BenchmarkResult]:
    model = load_weights("fast").config
    optimizer = create_optimizer(OptimizerConfig(), steps=10_000)
    train_step = create_detector_step(model, LossConfig(), optimizer, mixed_precision=resolve_mixed_precision())
    state = create_train_state(init_variables(model, seed=0), optimizer)

    def run_steps(batches: Iterable[Batch]) -> None:
        nonlocal state
        for batch in batches:
            state, _ = train_step(state, jax.tree.map(jnp.asarray, batch))
        jax.block_until_ready(state)

    examples = [Example(*draw_scene(seed, size=(256, 256), gsd=_GSD), gsd=_GSD) for seed in range(4)]
    batch = _load_batch(examples, settings, seed=0)
    device_batch = jax.tree.map(jnp.asarray, batch)
    is_label = batch["valid"] & ~batch["ignore"]
    labels_path = baselines.save_array("labels", np.column_stack([is_label.nonzero()[0], batch["boxes"][is_label]]))
    request = (baselines.save_array("images", batch["image"]), labels_path, settings.torch_device, settings.step_count)
    timers = {
        "step": create_timer(lambda: run_steps([device_batch] * settings.step_count)),
        "loaded": create_timer(lambda: run_steps(_iterate_batches(examples, settings))),
        "baseline": baselines.create_timer("PyTorch", "train_steps", *request),
    }
    times = {name: seconds / settings.step_count for name, seconds in time_interleaved(timers, rounds=1).items()}
    workload = f"train step, {settings.batch_size} crops of {settings.crop_size} px"
    yield BenchmarkResult(f"{workload} on the device", times["step"], "yolo26n-obb", times["baseline"])
    wait_fraction = max(1 - times["step"] / times["loaded"], 0)
    workload = f"{workload} from the host: waits for input {wait_fraction:.0%} of the time"
    yield BenchmarkResult(workload, times["loaded"], "the batch on the device", times["step"])


def main(argv: Sequence[str]) -> int:
    """Runs the timings with the arguments `argv`, and returns the exit status."""
    if unexpected := command.parse_flags(FLAGS, argv, __doc__):
        raise InputError(f"unexpected argument {unexpected[0]!r}")
    has_gpu = jax.default_backend() == "gpu"
    settings = _GPU_SETTINGS if has_gpu else _TOY_SETTINGS
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, synthetic images.")
    if not has_gpu:
        print("JAX has no GPU, so the inputs have toy sizes and the times only show that the code runs.")
    print(f"\n{TABLE_HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as directory, BaselineWorkers(Path(FLAGS.peers), Path(directory)) as baselines:
        for time_case in (_time_nms, _time_detection, _time_training):
            for result in time_case(baselines, settings):
                print(format_result(result), flush=True)
    return 0


if __name__ == "__main__":
    command.run_main(main)
