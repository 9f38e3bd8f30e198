import av
import numpy as np
import pytest
from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.formats.video import open_video, write_video


def write_noise_video(path, times):
    rng = np.random.default_rng(0)
    write_video(path, ((time, rng.integers(0, 256, (48, 64, 3), np.uint8)) for time in times), fps=10)
    return path


def test_video_keeps_variable_timestamps_from_zero(tmp_path):
    video = open_video(write_noise_video(tmp_path / "a:b.mp4", [5, 5.1, 5.15, 5.6, 5.7]))
    assert [frame.time for frame in video.read_frames()] == pytest.approx([0, 0.1, 0.15, 0.6, 0.7], abs=1e-3)
    assert [frame.time for frame in open_video(video.path, fps=2).read_frames()] == [0, 0.5, 1, 1.5, 2]


def test_video_applies_display_rotation(tmp_path):
    image = np.zeros((48, 64, 3), np.uint8)
    image[:16, :16] = 255
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48)
        stream.set_display_rotation(90)  # Anticlockwise, which takes the top left corner to the bottom left.
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")), *stream.encode()])
    video = open_video(tmp_path / "a.mp4")
    assert video.size == (48, 64)
    assert next(video.read_frames()).read_rgb((24, 32))[-6:, :6].min() > 200


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_truncated_video_yields_frames_and_then_raises(tmp_path, suffix):
    path = write_noise_video(tmp_path / f"a{suffix}", np.arange(40) / 10)
    assert len(list(open_video(path).read_frames())) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    indices = []
    with pytest.raises(InputError, match="truncated or corrupt after frame"):
        for frame in open_video(path).read_frames():
            indices.append(frame.index)
    assert 10 < len(indices) < 30


def test_frame_directory_is_in_numeric_order_and_needs_fps(tmp_path):
    for number in (9, 10, 100):
        Image.new("RGB", (8, 6), (number,) * 3).save(tmp_path / f"frame{number}.png")
    frames = list(open_video(tmp_path, fps=4).read_frames())
    assert [(frame.time, frame.read_rgb((8, 6))[0, 0, 0]) for frame in frames] == [(0, 9), (0.25, 10), (0.5, 100)]
    with pytest.raises(InputError, match="--fps"):
        open_video(tmp_path)


def test_open_video_rejects_other_files(tmp_path):
    (tmp_path / "a.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"a\.mp4: not a video"):
        open_video(tmp_path / "a.mp4")
