import numpy as np
import pytest
import shapely

from ossd_jax.imaging.windows import MaskedImage, Window
from ossd_jax.inference.scanning.coverage import find_window_gaps


@pytest.mark.parametrize("gsd", [0.03, 0.07, 0.13, 0.2, 0.5])
@pytest.mark.parametrize("is_tagged", [False, True])
def test_gap_reaches_the_window_edges_and_is_accurate_to_25_cm(gsd, is_tagged):
    window = Window(1001, 2002, 1001 + round(31 / gsd), 2002 + round(20 / gsd))
    gap_left = round(13 / gsd)
    rgb = np.random.default_rng(0).integers(1, 256, (window.height, window.width, 3), np.uint8)
    rgb[:, gap_left:] = 0
    rgb[: round(3 / gsd), : round(8 / gsd)] = 0  # Narrower than MIN_GAP_METRES.
    image = MaskedImage(rgb, rgb.any(axis=-1) if is_tagged else None)
    values = find_window_gaps(image, window, (0, 0, 10**6, 10**6), downsample_factor=1, gsd=gsd)
    nodata, uniform = shapely.from_wkb(values.astype(np.uint8).tobytes()).geoms
    gap, other = (nodata, uniform) if is_tagged else (uniform, nodata)
    assert other.is_empty
    assert gap.bounds[1:] == window[1:]
    assert gap.bounds[0] == pytest.approx(window.left + gap_left, abs=0.25 / gsd)
    assert gap.area == pytest.approx(gap.envelope.area)
