"""The progress bar over a video's frames."""

from collections.abc import Iterable


def show_frame_progress[Item](frames: Iterable[Item], stage: str, frame_count: int | None) -> Iterable[Item]:
    """Iterates over `frames`, about `frame_count` of them, with a bar labelled `stage` if stderr is a terminal."""
    from tqdm import tqdm

    return tqdm(frames, stage, total=frame_count, leave=False, unit="frame", delay=1, disable=None)
