"""The camera and its pose, from the EXIF and XMP metadata of a photo."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import math
import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ossd_jax.errors import NetworkError
from ossd_jax.formats.sources.paths import open_binary

if TYPE_CHECKING:
    from jaxtyping import Float

_Tag = ExifTags.Base
_MILLIMETRES_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
_FOCAL_RATIO_RANGE = (0.2, 100.0)
_MAX_ASPECT_ERROR = 0.01
_ORIENTATION_DEGREES = {1: 0, 6: 90, 3: 180, 8: 270}
"""The clockwise rotation from the stored image to the displayed one. The other EXIF orientations are reflections."""
_GIMBAL_TAGS = ("Gimbal{}Degree", "Camera{}Degree", "CameraOrientationNED/{}")
"""DJI and Autel, Parrot, Skydio. A pitch of -90 degrees is nadir, whereas in Pix4D's `Camera` namespace 0 is."""
_CAMERA_TO_GIMBAL = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
_CAMERA_TO_AIRFRAME = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
_NORTH_EAST_TO_EAST_NORTH = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])


class _Metadata(NamedTuple):
    exif: Mapping[int, Any]
    gps: Mapping[int, Any]
    xmp: bytes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CameraPose:
    """What a drone recorded about one photo. A value that it did not record is None."""

    lonlat: tuple[float, float] | None
    height: float | None
    """Metres above the take-off point."""
    focal_ratio: float | None
    """The focal length divided by the longer side of the image, which resizing does not change."""
    distortion: float
    """The first radial distortion coefficient of the lens."""
    rotation: Float[np.ndarray, "3 3"]
    """From (right, down, optical axis) of the displayed image to (east, north, down)."""
    has_yaw: bool
    has_pitch: bool
    """If False, `rotation` assumes a nadir view."""
    is_full_frame: bool
    """False for a cropped or mirrored image, whose pixels cannot be related to the optical axis."""
    time: datetime.datetime | None = None

    @property
    def pitch(self) -> float:
        """The elevation of the optical axis in degrees: -90 is nadir, and 0 is horizontal."""
        return -math.degrees(math.asin(np.clip(self.rotation[2, 2], -1, 1)))


def _read_metadata(path: Path) -> _Metadata:
    """Returns empty metadata for a file of another format, or with a corrupt header."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            open_binary(path) as file,
            Image.open(file, formats=["JPEG", "TIFF", "WEBP"]) as image,
        ):
            exif = image.getexif()
            tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
            xmp = image.info.get("xmp")
            return _Metadata(tags, exif.get_ifd(ExifTags.IFD.GPSInfo), xmp if isinstance(xmp, bytes) else b"")
    except NetworkError:
        raise
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError):
        return _Metadata({}, {}, b"")


def read_camera_id(path: Path) -> str | None:
    """Returns the make, model, focal length and digital zoom of the image at `path`, or None if EXIF has no model."""
    exif = _read_metadata(path).exif
    if not exif.get(_Tag.Model):
        return None
    return repr([exif.get(tag) for tag in (_Tag.Make, _Tag.Model, _Tag.FocalLength, _Tag.DigitalZoomRatio)])


def _parse_xmp(packet: bytes) -> dict[str, str]:
    """Returns the XMP properties by local name, whether they are written as attributes or as elements.

    The fields of a structure are keyed as `Structure/Field`, and Pix4D's camera namespace as `Camera:Name`.
    """
    from lxml import etree

    def get_key(qualified_name: str) -> str:
        namespace, _, name = qualified_name.rpartition("}")
        return f"Camera:{name}" if "/camera/1." in namespace.lower() else name

    def list_structures(element: Any) -> list[str]:
        return [get_key(ancestor.tag) for ancestor in element.iterancestors() if "rdf-syntax" not in ancestor.tag][:-1]

    try:
        root = etree.fromstring(packet.strip(b"\0 \r\n"), etree.XMLParser(recover=True, resolve_entities=False))
    except etree.XMLSyntaxError:
        return {}
    properties = {}
    for element in () if root is None else root.iter(etree.Element):
        names = list_structures(element)[:1]
        if "rdf-syntax" not in element.tag:
            names.append(get_key(element.tag))
            properties["/".join(names)] = (element.text or "").strip()
        properties |= {"/".join([*names, get_key(name)]): value for name, value in element.attrib.items()}
    return properties


def _parse_number(value: object) -> float | None:
    """Parses an EXIF number, or XMP text with a decimal or a fraction. Returns None unless the result is finite."""
    try:
        numerator, _, denominator = str(value).partition("/")
        number = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return None
    return number if math.isfinite(number) else None


def _find_number(properties: Mapping[str, str], *keys: str) -> float | None:
    numbers = (_parse_number(properties.get(key)) for key in keys)
    return next((number for number in numbers if number is not None), None)


def _parse_gps_coordinate(value: object, reference: object) -> float | None:
    parts = [_parse_number(part) for part in (value if isinstance(value, tuple) else [value])]
    if not parts or None in parts:
        return None
    degrees = sum((part or 0) / 60**index for index, part in enumerate(parts))
    hemisphere = reference.decode("latin-1") if isinstance(reference, bytes) else str(reference)
    return -abs(degrees) if hemisphere.upper().startswith(("S", "W")) else degrees


def _parse_position(gps: Mapping[int, Any], xmp: Mapping[str, str]) -> tuple[float, float] | None:
    """Prefers XMP, which has more digits. A drone with no GPS fix writes (0, 0)."""
    candidates = [
        # Some DJI firmware misspells the longitude.
        (_find_number(xmp, "GpsLongitude", "GpsLongtitude", "Longitude"), _find_number(xmp, "GpsLatitude", "Latitude")),
        (
            _parse_gps_coordinate(gps.get(ExifTags.GPS.GPSLongitude), gps.get(ExifTags.GPS.GPSLongitudeRef)),
            _parse_gps_coordinate(gps.get(ExifTags.GPS.GPSLatitude), gps.get(ExifTags.GPS.GPSLatitudeRef)),
        ),
    ]
    for longitude, latitude in candidates:
        if longitude is None or latitude is None:
            continue
        if (longitude or latitude) and abs(longitude) <= 180 and abs(latitude) < 90:
            return longitude, latitude
    return None


def _parse_focal_ratio(exif: Mapping[int, Any], xmp: Mapping[str, str], size: tuple[float, float]) -> float | None:
    """`size` is that of the image as the camera wrote it."""
    candidates = []
    calibrated_pixels = _find_number(xmp, "CalibratedFocalLength")
    centre_x = _find_number(xmp, "CalibratedOpticalCenterX")
    if calibrated_pixels and centre_x:
        candidates.append(calibrated_pixels / (2 * centre_x))
    if equivalent_millimetres := _parse_number(exif.get(_Tag.FocalLengthIn35mmFilm)):
        # The equivalent refers to the sensor's diagonal, and a 16:9 photo is the full width of a 4:3 sensor.
        is_three_by_two = abs(max(size) / min(size) - 1.5) < 0.05
        candidates.append(equivalent_millimetres / (36.0 if is_three_by_two else 34.6))
    millimetres = _parse_number(exif.get(_Tag.FocalLength))
    pixels_per_unit = _parse_number(exif.get(_Tag.FocalPlaneXResolution))
    unit = _MILLIMETRES_PER_UNIT.get(exif.get(_Tag.FocalPlaneResolutionUnit, 2))
    if millimetres and pixels_per_unit and unit:
        candidates.append(millimetres * pixels_per_unit / unit / max(size))
    zoom = max(_parse_number(exif.get(_Tag.DigitalZoomRatio)) or 1, 1)
    lowest, highest = _FOCAL_RATIO_RANGE
    return next((ratio * zoom for ratio in candidates if lowest < ratio * zoom < highest), None)


def _parse_distortion(xmp: Mapping[str, str]) -> float:
    """DJI's `DewarpData` is `date;fx,fy,cx,cy,k1,k2,p1,p2,k3`. `DewarpFlag` says that the camera has applied it."""
    coefficients = xmp.get("DewarpData", "").rpartition(";")[2].split(",")
    if len(coefficients) < 5 or _find_number(xmp, "DewarpFlag"):
        return 0.0
    return float(np.clip(_parse_number(coefficients[4]) or 0, -0.3, 0.1))


def _create_rotation(degrees: float, *, axis: int) -> Float[np.ndarray, "3 3"]:
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.roll([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]], axis, axis=(0, 1))


def _compose_rotation(yaw: float | None, pitch: float, roll: float | None) -> Float[np.ndarray, "3 3"]:
    """Returns the rotation from a body's (forward, right, down) to (east, north, down)."""
    attitude = _create_rotation(pitch, axis=1) @ _create_rotation(roll or 0, axis=0)
    return np.asarray(_NORTH_EAST_TO_EAST_NORTH @ _create_rotation(yaw or 0, axis=2) @ attitude)


def _parse_attitude(xmp: Mapping[str, str], make: str) -> tuple[Float[np.ndarray, "3 3"], bool, bool] | None:
    """Returns the rotation of the stored image and whether its yaw and its pitch are known, or None without tags."""
    flight_yaw = _find_number(xmp, "FlightYawDegree")
    for template in (*_GIMBAL_TAGS, "Camera:{}"):
        yaw, pitch, roll = (_find_number(xmp, template.format(angle)) for angle in ("Yaw", "Pitch", "Roll"))
        if pitch is None:
            continue
        if template not in _GIMBAL_TAGS:
            roll = -roll if roll and "sensefly" in make.lower() else roll
            return _compose_rotation(yaw, pitch, roll) @ _CAMERA_TO_AIRFRAME, yaw is not None, True
        if not (yaw or pitch or roll):
            # Some consumer drones write zeros whatever the gimbal's attitude.
            return _compose_rotation(flight_yaw, 0, 0) @ _CAMERA_TO_AIRFRAME, flight_yaw is not None, False
        yaw = flight_yaw if yaw is None else yaw
        return _compose_rotation(yaw, pitch, roll) @ _CAMERA_TO_GIMBAL, yaw is not None, True
    return None


def _parse_time(exif: Mapping[int, Any]) -> datetime.datetime | None:
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(str(exif.get(_Tag.DateTimeOriginal))[:19], "%Y:%m:%d %H:%M:%S")
    return None


def read_camera_pose(path: Path, size: tuple[int, int]) -> CameraPose | None:
    """Returns the pose of the photo at `path`, or None unless its XMP has a drone camera's attitude.

    Args:
        path: The image file.
        size: The width and height of the image with its EXIF orientation applied.
    """
    exif, gps, packet = _read_metadata(path)
    if b"Pitch" not in packet:
        return None
    xmp = _parse_xmp(packet)
    attitude = _parse_attitude(xmp, str(exif.get(_Tag.Make)))
    if attitude is None:
        return None
    rotation, has_yaw, has_pitch = attitude
    orientation = exif.get(_Tag.Orientation, 1)
    orientation = orientation if orientation in range(1, 9) else 1
    stored_size = size[::-1] if orientation >= 5 else size
    original_size = _parse_number(exif.get(_Tag.ExifImageWidth)), _parse_number(exif.get(_Tag.ExifImageHeight))
    width, height = (
        (abs(original_size[0]), abs(original_size[1])) if original_size[0] and original_size[1] else stored_size
    )
    aspect_error = math.log(max(width, height) / min(width, height) * min(size) / max(size))
    # An editor that rotated the pixels left no record of the direction.
    is_transposed = (width > height) != (stored_size[0] > stored_size[1])
    return CameraPose(
        lonlat=_parse_position(gps, xmp),
        height=_find_number(xmp, "RelativeAltitude", "Camera:AboveGroundAltitude"),
        focal_ratio=_parse_focal_ratio(exif, xmp, (width, height)),
        distortion=_parse_distortion(xmp),
        rotation=rotation @ _create_rotation(-_ORIENTATION_DEGREES.get(orientation, 0), axis=2),
        has_yaw=has_yaw and not is_transposed,
        has_pitch=has_pitch,
        is_full_frame=abs(aspect_error) < _MAX_ASPECT_ERROR and orientation in _ORIENTATION_DEGREES,
        time=_parse_time(exif),
    )
