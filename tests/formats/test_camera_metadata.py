import numpy as np
import pytest

from ossd_jax.formats.camera_metadata import read_camera_pose
from tests.flight_fixtures import format_dji_xmp, wrap_xmp, write_photo

PIX4D = 'xmlns:Camera="http://pix4d.com/camera/1.0/"'
SKYDIO = 'xmlns:s="https://www.skydio.com/drone-skydio/1.0/"'
NADIR = {"RelativeAltitude": "+40.50", "GimbalYawDegree": "+90.00", "GimbalPitchDegree": "-90.00"}
TOP_TO_EAST = [[0, -1, 0], [-1, 0, 0], [0, 0, 1]]


def read_pose(directory, xmp, *, size=(40, 30), displayed_size=None, **options):
    path = write_photo(directory / "a.jpg", np.zeros((*size[::-1], 3), np.uint8), xmp, **options)
    return read_camera_pose(path, displayed_size or size)


@pytest.mark.parametrize(
    ("xmp", "height"),
    [
        (format_dji_xmp(**NADIR, FlightYawDegree=70), 40.5),
        (format_dji_xmp(**NADIR | {"GimbalYawDegree": -90}, GimbalRollDegree=180) + b"\0", 40.5),
        (format_dji_xmp(**NADIR | {"GimbalYawDegree": None}, FlightYawDegree=90), 40.5),
        (
            wrap_xmp(
                '<rdf:Description xmlns:d="http://www.dji.com/drone-dji/1.0/"><d:GimbalYawDegree> 90 '
                "</d:GimbalYawDegree><d:GimbalPitchDegree>-90</d:GimbalPitchDegree></rdf:Description>"
            ),
            None,
        ),
        (
            wrap_xmp(f'<rdf:Description {PIX4D} Camera:Yaw="90" Camera:Pitch="0" Camera:AboveGroundAltitude="81/2"/>'),
            40.5,
        ),
        (
            wrap_xmp(
                f'<rdf:Description {SKYDIO}><s:VehicleOrientationNED s:Pitch="3" s:Yaw="5"/>'
                '<s:CameraOrientationNED s:Roll="0" s:Pitch="-90" s:Yaw="90"/></rdf:Description>'
            ),
            None,
        ),
        (
            wrap_xmp(
                f'<rdf:Description {SKYDIO}><s:CameraOrientationNED rdf:parseType="Resource">'
                "<s:Pitch>-90</s:Pitch><s:Yaw>90</s:Yaw></s:CameraOrientationNED></rdf:Description>"
            ),
            None,
        ),
    ],
    ids=["dji", "dji_roll_180", "flight_yaw", "elements", "pix4d", "skydio_attributes", "skydio_elements"],
)
def test_read_camera_pose_converts_each_convention(tmp_path, xmp, height):
    pose = read_pose(tmp_path, xmp, lonlat=(-70.5, -33.25))
    np.testing.assert_allclose(pose.rotation, TOP_TO_EAST, atol=1e-9)
    assert pose.lonlat == pytest.approx((-70.5, -33.25))
    assert pose.height == height
    assert pose.has_yaw and pose.has_pitch and pose.is_full_frame


@pytest.mark.parametrize(
    "xmp",
    [format_dji_xmp(GimbalPitchDegree=-60), wrap_xmp(f'<rdf:Description {PIX4D} Camera:Yaw="0" Camera:Pitch="30"/>')],
)
def test_read_camera_pose_tilts_towards_the_heading(tmp_path, xmp):
    pose = read_pose(tmp_path, xmp)
    assert pose.pitch == pytest.approx(-60)
    np.testing.assert_allclose(pose.rotation[:, 2], [0, 0.5, 0.75**0.5], atol=1e-9)


@pytest.mark.parametrize("xmp", [b"", b"Pitch", b"<a>Pitch", format_dji_xmp(GimbalPitchDegree="nan")])
def test_read_camera_pose_returns_none_without_an_attitude(tmp_path, xmp):
    assert read_pose(tmp_path, xmp) is None


@pytest.mark.parametrize(
    ("properties", "tags", "expected"),
    [
        ({"CalibratedFocalLength": 3666.7, "CalibratedOpticalCenterX": 2736}, {}, 3666.7 / 5472),
        ({}, {}, 24 / 36),
        ({}, {"DigitalZoomRatio": 2.0}, 48 / 36),
        ({}, {"FocalLengthIn35mmFilm": 0, "FocalLength": 8.8, "FocalPlaneXResolution": 5472 / 13.2 * 25.4}, 8.8 / 13.2),
        ({}, {"FocalLengthIn35mmFilm": None}, None),
    ],
)
def test_read_camera_pose_finds_focal_ratio_of_resized_photo(tmp_path, properties, tags, expected):
    xmp = format_dji_xmp(**NADIR, **properties)
    pose = read_pose(tmp_path, xmp, size=(60, 40), original_size=(5472, 3648), tags=tags)
    assert pose.focal_ratio == (expected and pytest.approx(expected, rel=1e-4))
    assert pose.is_full_frame


def test_read_camera_pose_detects_cropping_rotation_and_missing_fix(tmp_path):
    xmp = format_dji_xmp(**NADIR)
    assert not read_pose(tmp_path, xmp, original_size=(4000, 2250)).is_full_frame
    assert not read_pose(tmp_path, xmp, original_size=(3000, 4000)).has_yaw
    assert read_pose(tmp_path, xmp, lonlat=(0, 0)).lonlat is None


def test_read_camera_pose_applies_exif_orientation(tmp_path):
    pose = read_pose(tmp_path, format_dji_xmp(**NADIR), displayed_size=(30, 40), tags={"Orientation": 6})
    # A clockwise quarter turn moves the top edge, which faces east, to the right.
    np.testing.assert_allclose(pose.rotation[:, 0], [1, 0, 0], atol=1e-9)
    assert pose.has_yaw and pose.is_full_frame


@pytest.mark.parametrize(("flag", "expected"), [(0, -0.11), (1, 0)])
def test_read_camera_pose_reads_distortion_unless_dewarped(tmp_path, flag, expected):
    xmp = format_dji_xmp(**NADIR, DewarpFlag=flag, DewarpData="2022-06-08;3713.3,3713.3,7,-8,-0.11,0.01,0,0,-0.03")
    assert read_pose(tmp_path, xmp).distortion == expected
