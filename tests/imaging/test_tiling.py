import itertools

import pytest

from ossd_jax.imaging.tiling import MARGIN, choose_tile_size, compute_tile_spans


@pytest.mark.parametrize("max_size", [256, 1024])
def test_tiles_have_equal_size_cover_the_axis_and_keep_their_margin(max_size):
    for length in range(1, 5000, 7):
        for tile_size in (max_size, choose_tile_size(length, max_size)):
            tiles = compute_tile_spans(length, tile_size)
            assert tile_size <= max_size and tile_size % 32 == 0
            assert tiles[0].start == 0 and tiles[-1].stop >= length
            assert all(tile.stop - tile.start == tile_size and tile.start % 32 == 0 for tile in tiles)
            for left, right in itertools.pairwise(tiles):
                assert right.start + MARGIN <= right.core_start == left.core_stop <= left.stop - MARGIN


def test_axis_just_over_the_max_size_gives_two_equal_tiles():
    assert [(tile.start, tile.stop) for tile in compute_tile_spans(1030, choose_tile_size(1030, 1024))] == [
        (0, 576),
        (480, 1056),
    ]
