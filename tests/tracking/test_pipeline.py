"""From a synthetic video file to every output."""

import collections
import csv
import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio.transform import Affine

import ossd_jax
from ossd_jax.errors import InputError
from ossd_jax.evaluation.synthetic_tracking import count_true_crossings, score_tracks, write_counting_lines
from ossd_jax.formats.video import open_video, write_video
from ossd_jax.scenes import SyntheticVideo
from tests.browser_fixtures import launch_browser, open_page

JUNCTION = np.array([500_000, 5_300_000])


@pytest.fixture(scope="module")
def video():
    video = SyntheticVideo(1, size=(512, 384), gsd=0.12, duration=6, fps=12)
    # In the last frames a lorry stands 0.24 m from a counting line, which is within the error of its box.
    video.times, video.ground_boxes, video.speeds = video.times[:61], video.ground_boxes[:61], video.speeds[:61]
    return video


@pytest.fixture(scope="module")
def directory(tmp_path_factory, video):
    directory = tmp_path_factory.mktemp("video")
    write_video(directory / "a.mp4", ((time, video.draw_frame(i)) for i, time in enumerate(video.times)), fps=12)
    write_counting_lines(directory / "lines.csv", video)
    (directory / "zones.csv").write_text("name,x,y\n=<b>,0,0\n=<b>,200,0\n=<b>,200,384\n=<b>,0,384\n")
    size = len(video.orthophoto)
    transform = Affine(0.12, 0, JUNCTION[0] - size * 0.06, 0, -0.12, JUNCTION[1] + size * 0.06)
    with rasterio.open(directory / "ortho.tif", "w", "GTiff", size, size, 3, "EPSG:32632", transform, "uint8") as file:
        file.write(video.orthophoto.transpose(2, 0, 1))
    return directory


@pytest.fixture(scope="module")
def tracks(directory):
    names = {"lines": "lines.csv", "zones": "zones.csv", "reference": "ortho.tif"}
    return ossd_jax.track_vehicles(directory / "a.mp4", **{key: directory / name for key, name in names.items()})


def test_tracks_match_the_ground_truth(video, tracks):
    scores = score_tracks(video, tracks.to_columns())
    assert scores.idf1 >= 0.97
    assert max(scores.speed_error, scores.max_parked_speed) < 0.3
    assert scores.reversed_fraction == 0
    counts = collections.Counter()
    for line, direction, count in zip(*map(tracks.line_counts.get, ("line", "direction", "count")), strict=True):
        counts[line, direction] += count
    assert counts.total()
    assert counts == count_true_crossings(video)


def test_map_layers_lie_on_the_true_paths(video, tracks, tmp_path):
    assert tracks.gsd == pytest.approx(0.12, rel=0.01)
    tracks.to_file(tmp_path / "a.gpkg")
    assert set(pyogrio.list_layers(tmp_path / "a.gpkg")[:, 0]) == {"tracks", "line_counts", "turning_movements"}
    paths = shapely.from_wkb(pyogrio.raw.read(tmp_path / "a.gpkg", layer="tracks")[2])
    true_centres = video.ground_boxes[video.speeds > 0, :2] * (1, -1) + JUNCTION
    assert np.median(shapely.distance(shapely.centroid(paths), shapely.multipoints(true_centres))) < 0.4
    tracks.to_file(tmp_path / "a.geojson")
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert len(features) == len(paths)
    assert features[0]["geometry"]["coordinates"][0] == pytest.approx([9, 47.853], abs=0.002)


def test_csv_has_every_frame_and_protects_edits(video, tracks, tmp_path):
    tracks.to_file(tmp_path / "a.csv")
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert ",".join(header).startswith("frame,time,track_id,x,y,length,width,angle,score,class,speed,")
    assert {int(row[0]) for row in rows} == set(range(len(video.times)))
    tracks.to_file(tmp_path / "a.csv")
    (tmp_path / "a.lines.csv").write_text("edited")
    with pytest.raises(InputError, match="was modified"):
        tracks.to_file(tmp_path / "a.csv")
    with pytest.raises(InputError, match="is an input"):
        tracks.to_file(tracks.video.path, overwrite=True)


def test_annotated_video_keeps_the_timestamps(video, tracks, tmp_path):
    tracks.to_file(tmp_path / "a.mp4")
    assert [frame.time for frame in open_video(tmp_path / "a.mp4").read_frames()] == pytest.approx(
        video.times, abs=1e-3
    )


def test_page_shows_counts_offline_and_names_as_text(tracks, tmp_path):
    tracks.to_file(tmp_path / "a.html")
    with launch_browser() as browser, open_page(browser) as page:
        page.goto((tmp_path / "a.html").as_uri())
        counts = page.locator("table").first.locator("td:last-child").all_text_contents()
        assert sum(map(int, counts)) == sum(tracks.line_counts["count"])
        assert "=<b>" in page.locator(".leaflet-tooltip").all_text_contents()


def test_truncated_video_gives_tracks_an_estimated_gsd_and_status_1(directory, tmp_path, ossd):
    content = (directory / "a.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(content[: len(content) // 2])
    result = ossd("track", tmp_path / "cut.mp4", f"--output={tmp_path}/a.csv")
    assert result.status == 1
    assert "cut.mp4: is truncated" in result.err
    assert float(result.err.partition("estimated gsd=")[2].split()[0]) == pytest.approx(0.12, rel=0.12)
    assert len((tmp_path / "a.summary.csv").read_text().splitlines()) > 10


def test_map_output_without_reference_is_rejected(directory, tmp_path, ossd):
    result = ossd("track", directory / "a.mp4", f"--output={tmp_path}/a.gpkg")
    assert (result.status, "pass --reference" in result.err) == (1, True)
