"""`track_vehicles`, and the steps from a video file to its tracks that `ossd track` shares with it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.video import Frame, Video, open_video
from ossd_jax.imaging.radiometry import IDENTITY
from ossd_jax.inference.detector import Detector, check_gsd
from ossd_jax.tracking.homography import compute_scale, create_scaling
from ossd_jax.tracking.observations import (
    Observations,
    estimate_video_gsd,
    estimate_video_tone_curve,
    observe_video,
    refine_gsd,
)
from ossd_jax.tracking.outputs import TrackOutputs
from ossd_jax.tracking.progress import show_frame_progress
from ossd_jax.tracking.results import TrackingResults
from ossd_jax.tracking.tracker import compute_tracks

if TYPE_CHECKING:
    from ossd_jax.tracking.count_shapes import CountShapes, ShapeType

_LOGGER = logging.getLogger(__name__)
DEFAULT_INTERVAL = 900.0
DEFAULT_DETECTION_RATE = 10.0
_MIN_INTERVAL = 1.0
_LOW_SCORE_RATIO = 0.3
"""Detections down to this fraction of the score threshold may continue a track."""
_MAX_FEATURELESS_FRACTION = 0.1
_MAX_GSD_MISMATCH = 1.1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tracks(TrackingResults):
    """The result of `track_vehicles`.

    `summary`, `line_counts` and `turning_movements` are dictionaries of columns, which `pandas.DataFrame` accepts.
    """

    errors: Sequence[str] = ()
    """Why the result is incomplete, if it is."""

    def __repr__(self) -> str:
        return f"<Tracks: {len(self)} in {len(self.frame_times)} frames of {self.video.path}>"

    def to_columns(self) -> dict[str, np.ndarray]:
        """Returns the columns of the track CSV, with a row for each vehicle in each frame."""
        chunks = [self.build_columns(rows) for _, rows in self.generate_rows()]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def to_dataframe(self) -> Any:
        """Returns `to_columns` as a `pandas.DataFrame`."""
        import pandas

        return pandas.DataFrame(self.to_columns())

    def to_file(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Writes the tracks as `ossd track --output` does.

        Args:
            path: A .csv, .mp4 or .html file, or with a reference a .gpkg or .geojson file.
            overwrite: Whether to replace files that were made or edited outside `ossd track`.
        """
        outputs = TrackOutputs(
            [Path(path).expanduser()],
            inputs=self.input_paths,
            has_lines=bool(self.lines),
            has_zones=bool(self.zones),
            has_reference=self.georeference is not None,
            overwrite=overwrite,
        )
        outputs.write(self)


@dataclasses.dataclass(frozen=True)
class TrackingOptions:
    """The arguments of `track_vehicles`, which documents them."""

    gsd: float | None = None
    lines: Path | None = None
    zones: Path | None = None
    interval: float = DEFAULT_INTERVAL
    reference: Path | None = None
    weights: str | Path = "fast"
    engine: str | None = None
    min_score: float | None = None
    detection_rate: float = DEFAULT_DETECTION_RATE
    normalize: bool = True
    progress: bool = False

    def __post_init__(self) -> None:
        if not _MIN_INTERVAL <= self.interval < math.inf:
            raise InputError(f"interval must be at least {_MIN_INTERVAL:g} second, got {self.interval:g}")
        if not 0 < self.detection_rate < math.inf:
            raise InputError(f"detection_rate must be above 0, in frames per second, got {self.detection_rate:g}")
        if self.min_score is not None and not 0 < self.min_score <= 1:
            raise InputError(f"min_score must be above 0 and at most 1, got {self.min_score:g}")

    def list_input_paths(self, video: Video) -> list[Path]:
        """Returns the files that tracking `video` reads, which no output may replace."""
        return [*video.files, *filter(None, [self.lines, self.zones, self.reference])]


def _read_shapes(path: Path | None, shape_type: ShapeType, options: TrackingOptions) -> CountShapes | None:
    if path is None:
        return None
    from ossd_jax.tracking.count_shapes import read_count_shapes

    return read_count_shapes(path, shape_type, has_reference=options.reference is not None)


def _report_camera_problems(results: TrackingResults, observations: Observations) -> list[str]:
    """Logs warnings about the camera's motion in `observations`, and returns the errors that it causes in `results`."""
    path = results.video.path
    sample_count = len(observations.samples)
    if observations.featureless_count > _MAX_FEATURELESS_FRACTION * sample_count:
        _LOGGER.warning(
            "%s: %.0f%% of the frames have no background texture, so speeds there assume a fixed camera",
            path,
            100 * observations.featureless_count / sample_count,
        )
    last_time = max(sample.time for sample in observations.samples if sample.shot == 0)
    if not any(camera_path.times[-1] > last_time for camera_path in results.camera_paths.values()):
        return []
    message = f"{path}: the view after {last_time:.2f} s does not match the one before, as at a cut"
    if results.lines or results.zones or results.georeference:
        return [f"{message}; counts and map positions end there"]
    _LOGGER.warning("%s; tracks start anew there, and assume the same gsd", message)
    return []


def run_tracking(video: Video, options: TrackingOptions) -> Tracks:
    """Returns the tracks of `video` under `options`. A truncated video gives those up to the break, with `errors`."""
    lines = _read_shapes(options.lines, "LineString", options)
    zones = _read_shapes(options.zones, "Polygon", options)
    detector = Detector.load(options.weights, options.engine)
    if detector.config.gsd is None:
        raise InputError(f"{options.weights}: tracking requires a model with a gsd, got one with a fixed input size")
    if options.gsd is not None:
        check_gsd(options.gsd, detector.config.gsd)
    score_threshold = options.min_score or detector.score_threshold
    curve = estimate_video_tone_curve(video) if options.normalize else IDENTITY

    georeference = None
    if options.reference:
        from ossd_jax.tracking.reference import register_to_reference

        first_frame = curve.apply(video.sample_images(1, video.size)[0])
        to_ground, georeference = register_to_reference(first_frame, options.reference)
        gsd = compute_scale(to_ground, video.size)
        check_gsd(gsd, detector.config.gsd)
        if options.gsd and abs(math.log(gsd / options.gsd)) > math.log(_MAX_GSD_MISMATCH):
            _LOGGER.warning("%s: gsd=%g is ignored, since the reference gives %.3g", video.path, options.gsd, gsd)
        for shapes in filter(None, [lines, zones]):
            shapes.project_to_ground(to_ground, georeference)  # Fails before the long pass, if at all.
    else:
        gsd = options.gsd or estimate_video_gsd(video, detector, curve, rate=options.detection_rate)

    with contextlib.closing(video.read_frames()) as decoded_frames:
        frames: Iterable[Frame] = decoded_frames
        if options.progress:
            frames = show_frame_progress(frames, "tracking", video.frame_count)
        observations = observe_video(
            frames,
            detector,
            frame_size=video.size,
            gsd=gsd,
            curve=curve,
            rate=options.detection_rate,
            min_score=_LOW_SCORE_RATIO * score_threshold,
        )
    if not options.reference:
        if options.gsd is None:
            gsd = refine_gsd(observations, detector, gsd)
            _LOGGER.warning("%s: gsd is not set; estimated gsd=%.3g m/pixel, which scales every speed", video.path, gsd)
        to_ground = create_scaling(gsd)

    tracks, camera_paths = compute_tracks(observations, to_ground, score_threshold=score_threshold)
    results = Tracks(
        video=video,
        frame_times=observations.frame_times,
        tracks=tracks,
        camera_paths=camera_paths,
        class_names=tuple(detector.class_names),
        gsd=gsd,
        first_frame_to_ground=to_ground,
        georeference=georeference,
        lines=lines.project_to_ground(to_ground, georeference) if lines else {},
        zones=zones.project_to_ground(to_ground, georeference) if zones else {},
        interval=options.interval,
        input_paths=options.list_input_paths(video),
    )
    errors = [str(observations.error)] if observations.error else []
    return dataclasses.replace(results, errors=(*errors, *_report_camera_problems(results, observations)))


def parse_optional_path(path: str | Path | None) -> Path | None:
    """Returns `path` with `~` expanded, or None for None."""
    return None if path is None else Path(path).expanduser()


def track_vehicles(
    video: str | Path,
    *,
    gsd: float | None = None,
    fps: float | None = None,
    lines: str | Path | None = None,
    zones: str | Path | None = None,
    interval: float = DEFAULT_INTERVAL,
    reference: str | Path | None = None,
    weights: str | Path = "fast",
    engine: str | None = None,
    min_score: float | None = None,
    detection_rate: float = DEFAULT_DETECTION_RATE,
    normalize: bool = True,
    progress: bool = False,
) -> Tracks:
    """Tracks the vehicles in a video taken from above, as `ossd track` does.

    Args:
        video: A video file, or a directory of frames.
        gsd: The metres per pixel of the first frame. By default it comes from `reference`, or else from the vehicles.
        fps: The frames per second of a directory. For a file, it replaces the timestamps.
        lines: A file of lines whose crossings are counted.
        zones: A file of polygons between which turning movements are counted.
        interval: The seconds that one row of a count table covers.
        reference: A georeferenced raster of the site, which gives the tracks map positions.
        weights: A bundled model, a weights file or a training workdir.
        engine: `jax` or `openvino`. None selects the faster one.
        min_score: The score from which a detection is confident. None selects the model's threshold.
        detection_rate: About how many frames per second are searched. Tracks are interpolated over the others.
        normalize: Whether to correct dark and low-contrast video.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The tracks. If the video is truncated they end at the break, which is logged and listed in their `errors`.
    """
    options = TrackingOptions(
        gsd=gsd,
        lines=parse_optional_path(lines),
        zones=parse_optional_path(zones),
        interval=interval,
        reference=parse_optional_path(reference),
        weights=weights,
        engine=engine,
        min_score=min_score,
        detection_rate=detection_rate,
        normalize=normalize,
        progress=progress,
    )
    tracks = run_tracking(open_video(Path(video).expanduser(), fps=fps), options)
    for error in tracks.errors:
        _LOGGER.error("%s", error)
    return tracks
