"""The pass over a video's pixels: camera motion and detections on a subset of its frames."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.video import Frame, Size, Video
from ossd_jax.imaging import radiometry
from ossd_jax.imaging.radiometry import ToneCurve
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.gsd_estimation import CAR_WIDTH, estimate_gsd
from ossd_jax.records import Detections
from ossd_jax.tracking.camera_motion import CameraMotionEstimator
from ossd_jax.tracking.homography import compute_scale, create_scaling, project_boxes

if TYPE_CHECKING:
    from jaxtyping import Float

_TONE_FRAME_COUNT = 5
_TONE_FRAME_WIDTH = 960
_SAMPLE_PERIOD_TOLERANCE = 0.75
"""A frame is sampled after this fraction of the period, so that 24 frames a second give 12 samples and not 8."""
_CAR_LENGTH = 4.55
"""Metres. Fleets differ by about 7% either way, from city cars to pickups."""
_MAX_ZOOM = 8.0
_GSD_RETRY_SECONDS = (0, 1, 2, 4, 8, 15, 30, 60, 120)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The camera pose and the detections of one sampled frame."""

    time: float
    shot: int
    to_first_frame: Float[np.ndarray, "3 3"]
    detections: Detections
    """In the frame's own pixels."""


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """All that tracking needs from a video's pixels."""

    frame_size: Size
    frame_times: Float[np.ndarray, " frames"]
    samples: list[Sample]
    featureless_count: int = 0
    """The number of samples with too little background texture to measure the camera's motion."""
    error: InputError | None = None
    """Why the frames end early, if they do."""


def _scale_size(size: Size, scale_factor: float) -> Size:
    return max(round(size[0] * scale_factor), 1), max(round(size[1] * scale_factor), 1)


def estimate_video_tone_curve(video: Video) -> ToneCurve:
    """Returns one curve for all frames of `video`, so that scores do not flicker with a per-frame estimate."""
    images = video.sample_images(_TONE_FRAME_COUNT, _scale_size(video.size, min(_TONE_FRAME_WIDTH / video.size[0], 1)))
    sample = radiometry.concatenate_samples([radiometry.sample_segments(image) for image in images])
    return radiometry.estimate_tone_curve(sample)


def _select_frames(frames: Iterable[Frame], rate: float, frame_times: list[float]) -> Iterator[Frame]:
    """Yields about `rate` of `frames` per second, and the last one. Appends the time of each to `frame_times`."""
    next_time = 0.0
    skipped_frame = None
    try:
        for frame in frames:
            frame_times.append(frame.time)
            skipped_frame = frame
            if frame.time >= next_time:
                next_time = frame.time + _SAMPLE_PERIOD_TOLERANCE / rate
                skipped_frame = None
                yield frame
    except InputError:
        yield from filter(None, [skipped_frame])
        raise
    yield from filter(None, [skipped_frame])


def estimate_video_gsd(video: Video, detector: Detector, curve: ToneCurve, *, rate: float) -> float:
    """Returns the metres per pixel of the first frame of `video`, from the first frame whose vehicles decide it.

    Args:
        video: The video.
        detector: The detector whose class widths give the scale.
        curve: The video's tone curve.
        rate: The frames per second at which the camera is followed to a later frame.
    """
    estimator = CameraMotionEstimator(video.size)
    retry_times = list(_GSD_RETRY_SECONDS)
    with contextlib.closing(video.read_frames()) as frames:
        for frame in _select_frames(frames, rate, []):
            pose = estimator.register_frame(curve.apply(frame.read_rgb(estimator.working_size)), frame.time)
            estimator.update_keyframe(np.zeros((0, 5)))
            if frame.time < retry_times[0]:
                continue
            if gsd := estimate_gsd(detector, curve.apply(frame.read_rgb(video.size))):
                return gsd / compute_scale(pose.to_first_frame, video.size)
            retry_times = [time for time in retry_times if time > frame.time]
            if not retry_times:
                break
    raise InputError(f"{video.path}: gsd is not set and cannot be estimated from its vehicles; pass --gsd")


def _choose_read_size(detector: Detector, frame_size: Size, gsd: float) -> Size:
    """Returns the smallest size of a frame at `gsd` that loses nothing that `detector` uses."""
    assert detector.config.gsd
    source_gsd = detector.config.gsd * (detector.cascade.finest_source if detector.weights.refiner else 1)
    return _scale_size(frame_size, min(gsd / source_gsd, 1))


def observe_video(
    frames: Iterable[Frame],
    detector: Detector,
    *,
    frame_size: Size,
    gsd: float,
    curve: ToneCurve,
    rate: float,
    min_score: float,
) -> Observations:
    """Estimates the camera's pose and detects the vehicles in a subset of `frames`.

    Args:
        frames: Every frame of the video. An InputError from them ends the pass, and is returned in the result.
        detector: A detector with a model gsd.
        frame_size: The width and height of a frame.
        gsd: The metres per pixel of the first frame. That of a later frame follows the camera's climb or zoom.
        curve: The video's tone curve.
        rate: The frames to sample per second.
        min_score: The lowest score to keep.
    """
    estimator = CameraMotionEstimator(frame_size)
    frame_times: list[float] = []
    samples: list[Sample] = []
    error = None
    frame_gsd = gsd
    try:
        for frame in _select_frames(frames, rate, frame_times):
            # The size is rounded to a few percent, since each new one reconfigures the scaler and the network.
            rounded_gsd = gsd * 1.04 ** round(math.log(frame_gsd / gsd, 1.04))
            read_size = _choose_read_size(detector, frame_size, rounded_gsd)
            motion_size = max(read_size, estimator.working_size)
            image = curve.apply(frame.read_rgb(motion_size))
            pose = estimator.register_frame(image, frame.time)
            frame_gsd = gsd * float(np.clip(compute_scale(pose.to_first_frame, frame_size), 1 / _MAX_ZOOM, _MAX_ZOOM))

            pixel_size = np.divide(frame_size, motion_size)
            detections = detector.detect_without_validation(image, tuple(rounded_gsd * pixel_size), min_score)
            boxes = project_boxes(detections.boxes.astype(float), create_scaling(pixel_size))
            estimator.update_keyframe(boxes[detections.scores >= detector.score_threshold])
            compact = Detections(
                boxes.astype(np.float32),
                detections.scores.astype(np.float32),
                detections.classes.astype(np.int16),
                detections.front_scores.astype(np.float32),
            )
            samples.append(Sample(frame.time, pose.shot, pose.to_first_frame, compact))
    except InputError as caught:
        if not samples:
            raise
        error = caught
    times = np.array(frame_times)
    return Observations(frame_size, times[times <= samples[-1].time], samples, estimator.featureless_count, error)


def refine_gsd(observations: Observations, detector: Detector, gsd: float) -> float:
    """Returns the first frame's gsd at which the cars that `detector` found in `observations` have the usual length.

    It rests on every sampled frame, where the estimate `gsd` rests on the widths of a few vehicles in one. A length
    has a smaller relative error. A model with no class of a car's width keeps `gsd`.
    """
    class_widths = detector.weights.typical_widths or [CAR_WIDTH]
    class_index = int(np.argmin(class_widths))
    lengths = [np.zeros(0)]
    for sample in observations.samples:
        detections = sample.detections
        is_car = (detections.classes == class_index) & (detections.scores >= detector.score_threshold)
        if sample.shot == 0:
            lengths.append(detections.boxes[is_car, 2] * compute_scale(sample.to_first_frame, observations.frame_size))
    all_lengths = np.concatenate(lengths)
    has_cars = len(all_lengths) and math.isclose(class_widths[class_index], CAR_WIDTH, rel_tol=0.25)
    return _CAR_LENGTH / float(np.median(all_lengths)) if has_cars else gsd
