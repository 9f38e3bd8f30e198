import cv2
import numpy as np

from ossd_jax.tracking.camera_motion import CameraMotionEstimator
from ossd_jax.tracking.homography import get_frame_corners, project_points

SIZE = (256, 144)


def make_ground(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (80, 240, 3), np.uint8)
    return cv2.resize(noise, None, fx=6, fy=6, interpolation=cv2.INTER_CUBIC)


def get_pose(*, x=0.0, angle=0.0, scale=1.0):
    """Returns the transform from a frame to the ground, in OpenCV's coordinates."""
    matrix = cv2.getRotationMatrix2D((128, 72), angle, scale) + np.array([[0, 0, 110 + x], [0, 0, 170]])
    return np.vstack([matrix, [0, 0, 1]])


def render_frame(ground, pose):
    return cv2.warpPerspective(ground, pose, SIZE, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def register_frames(frames):
    estimator = CameraMotionEstimator(SIZE)
    for index, frame in enumerate(frames):
        yield estimator.register_frame(frame, index / 8)
        estimator.update_keyframe(np.zeros((0, 5)))


def compute_max_error(poses, *, noise=0):
    ground, rng = make_ground(0), np.random.default_rng(0)
    gains = 1 - 0.4 * np.linspace(0, 1, len(poses))
    frames = (
        (render_frame(ground, pose) * gain + rng.integers(0, noise + 1, (*SIZE[::-1], 1))).clip(0, 255).astype(np.uint8)
        for pose, gain in zip(poses, gains, strict=True)
    )
    corners = get_frame_corners(SIZE)
    errors = [
        project_points(corners, actual.to_first_frame) - project_points(corners - 0.5, np.linalg.solve(poses[0], pose))
        for actual, pose in zip(register_frames(frames), poses, strict=True)
    ]
    return np.abs(np.array(errors) - 0.5).max()


def test_hover_does_not_drift_under_noise_and_changing_exposure():
    assert compute_max_error([get_pose(x=5 * np.sin(i / 5), angle=np.sin(i / 9)) for i in range(150)], noise=10) < 0.3


def test_turn_and_climb_are_followed():
    assert compute_max_error([get_pose(angle=3 * i, scale=1.01**i) for i in range(40)]) < 1


def test_flight_is_followed_beyond_the_first_view():
    assert compute_max_error([get_pose(x=15 * i) for i in range(50)]) < 4


def test_flash_resumes_the_shot_and_cut_starts_another():
    first, second = (render_frame(make_ground(seed), get_pose()) for seed in (0, 1))
    frames = [first] * 6 + [np.full_like(first, 255)] + [first] * 2 + [second] * 2
    assert [pose.shot for pose in register_frames(frames)] == [0] * 6 + [1, 0, 0, 2, 2]
