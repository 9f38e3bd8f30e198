"""Synthetic drone flights with exact ground truth. The ray tracer shares no code with the package."""

import dataclasses
import datetime

import cv2
import numpy as np
import rasterio.warp
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from ossd_jax.records import Detections
from tests.fakes import FakeDetector
from tests.raster_fixtures import compute_geodesic_offsets

ORIGIN = (11.57, 48.14)
FOCAL_RATIO = 24 / 34.6
VEHICLE_HEIGHT = 1.0
_TEXTURE_SIZE = 1536
_TEXTURE_GSD = 0.2


@dataclasses.dataclass(frozen=True)
class Camera:
    """A pose in metres from ORIGIN, with DJI's angles in degrees."""

    east: float = 0.0
    north: float = 0.0
    height: float = 40.0
    yaw: float = 0.0
    pitch: float = -90.0
    roll: float = 0.0


class CarParkDetector(FakeDetector):
    """Measures each car apart from the others, whose pixels may lie inside its axis-aligned bounds."""

    def __call__(self, image, gsd, **options):
        mask = cv2.inRange(np.ascontiguousarray(image), (172, 0, 0), (255, 255, 70))
        count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
        parts = [Detections.empty()]
        for label in range(1, count):
            left, top, width, height, _ = statistics[label]
            region = np.s_[top : top + height, left : left + width]
            detections = super().__call__(image[region] * (labels[region] == label)[..., None], gsd, **options)
            parts.append(detections.replace_boxes(detections.boxes + np.array([left, top, 0, 0, 0])))
        return Detections.concatenate(parts)


def convert_to_lonlat(points, origin=ORIGIN):
    local = f"+proj=aeqd +lon_0={origin[0]} +lat_0={origin[1]} +datum=WGS84"
    return np.array(rasterio.warp.transform(local, "EPSG:4326", *np.asarray(points, float).T)).T


def convert_to_metres(lonlat, origin=ORIGIN):
    return compute_geodesic_offsets(origin, lonlat)


def format_dji_xmp(**properties):
    attributes = " ".join(f'drone-dji:{name}="{value}"' for name, value in properties.items() if value is not None)
    return wrap_xmp(f'<rdf:Description xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/" {attributes}/>')


def wrap_xmp(description):
    rdf = f'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">{description}</rdf:RDF>'
    return (
        f'<?xpacket begin="" id="a"?><x:xmpmeta xmlns:x="adobe:ns:meta/">{rdf}</x:xmpmeta><?xpacket end="w"?>'.encode()
    )


def write_photo(path, pixels, xmp, *, lonlat=ORIGIN, original_size=None, seconds=0, tags=None):
    """Writes a JPEG with `xmp` and a drone's EXIF. `tags` overrides EXIF tags by name."""
    width, height = original_size or pixels.shape[1::-1]
    time = datetime.datetime(2025, 6, 1, 9) + datetime.timedelta(seconds=seconds)
    values = {"Make": "DJI", "FocalLengthIn35mmFilm": 24, "ExifImageWidth": width, "ExifImageHeight": height}
    values |= {"DateTimeOriginal": f"{time:%Y:%m:%d %H:%M:%S}", **(tags or {})}
    exif = Image.Exif()
    for name, value in values.items():
        if value is not None:
            (exif if name in ("Make", "Orientation") else exif.get_ifd(ExifTags.IFD.Exif))[ExifTags.Base[name]] = value
    longitude, latitude = ((abs(value) // 1, abs(value) * 60 // 1 % 60, abs(value) * 3600 % 60) for value in lonlat)
    gps = {1: "NS"[int(lonlat[1] < 0)], 2: latitude, 3: "EW"[int(lonlat[0] < 0)], 4: longitude}
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps)
    Image.fromarray(pixels).save(path, quality=95, subsampling=0, exif=exif, xmp=xmp)
    return path


def create_car_park(rng, *, width, length, occupancy=0.6):
    """Returns (east, north, bearing in degrees) of cars in bays 2.7 m apart, in rows 9 m apart."""
    east, north = np.meshgrid(np.arange(-width / 2, width / 2, 2.7), np.arange(-length / 2, length / 2, 9.0))
    cars = np.column_stack([east.ravel(), north.ravel(), rng.choice([0, 180], east.size)])
    cars += rng.normal(0, [0.05, 0.2, 1], cars.shape)
    return cars[rng.random(len(cars)) < occupancy]


class Site:
    """Textured terrain with cars of 4.5 by 1.8 m in the colours that `FakeDetector` finds."""

    def __init__(self, rng, *, get_elevation=lambda east, north: 0 * east):
        shape = (_TEXTURE_SIZE, _TEXTURE_SIZE)
        noises = [rng.normal(size=(_TEXTURE_SIZE // step,) * 2).astype(np.float32) for step in (5, 12)]
        octaves = [cv2.resize(noise, shape, interpolation=cv2.INTER_CUBIC) for noise in noises]
        self._texture = (110 + 25 * sum(octaves)).clip(0, 255).astype(np.uint8)
        self.get_elevation = get_elevation

    def render(self, camera, cars, *, size=(400, 300), distortion=0.0):
        """Returns the view of `camera`. `distortion` is k1 of the Brown model."""
        focal_length = FOCAL_RATIO * size[0]
        # The columns are the optical axis, right and down, in north, east and down.
        attitude = Rotation.from_euler("ZYX", [camera.yaw, camera.pitch, camera.roll], degrees=True).as_matrix()
        intrinsics = np.array([[focal_length, 0, size[0] / 2 - 0.5], [0, focal_length, size[1] / 2 - 0.5], [0, 0, 1]])
        coefficients = np.array([distortion, 0, 0, 0])
        grid_size = (size[0] // 4, size[1] // 4)
        pixels = np.stack(np.meshgrid(*(4 * np.arange(count) + 1.5 for count in grid_size)), axis=-1)
        right, down = cv2.undistortPoints(pixels.reshape(-1, 1, 2), intrinsics, coefficients).reshape(-1, 2).T
        ray_north, ray_east, ray_down = attitude @ [np.ones_like(right), right, down]
        elevation = 0
        for _ in range(6):
            distance = (camera.height - elevation) / np.maximum(ray_down, 0.05)
            east, north = camera.east + distance * ray_east, camera.north + distance * ray_north
            elevation = self.get_elevation(east, north)
        coarse_map = (np.stack([east, -north], axis=-1) / _TEXTURE_GSD + _TEXTURE_SIZE / 2).astype(np.float32)
        texture_map = cv2.resize(coarse_map.reshape(*pixels.shape), size)
        grey = cv2.remap(self._texture, texture_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        image = np.repeat(grey[..., None], 3, axis=-1)
        for car_east, car_north, bearing in cars:
            for rear, colour in ((-2.25, (255, 0, 0)), (1.0, (255, 255, 0))):
                corners = np.array([2.25 - 0.9j, 2.25 + 0.9j, rear + 0.9j, rear - 0.9j]) * np.exp(
                    1j * np.radians(bearing)
                )
                depth = camera.height - VEHICLE_HEIGHT - self.get_elevation(car_east, car_north)
                offsets = [corners.real + car_north - camera.north, corners.imag + car_east - camera.east, [depth] * 4]
                points = (attitude.T @ offsets)[[1, 2, 0]].T
                if (np.linalg.norm(points[:, :2], axis=1) < 1.2 * points[:, 2]).all():
                    polygon = cv2.projectPoints(points.copy(), np.zeros(3), np.zeros(3), intrinsics, coefficients)[0]
                    cv2.fillConvexPoly(image, np.round(16 * polygon).astype(np.int32), colour, shift=4)
        return image


def plan_flight(rng, *, lines, photos_per_line, height=40.0, bearing=20.0):
    """Returns cameras along alternating flight lines, with about 70% forward and 55% side overlap."""
    cameras = []
    for line in range(lines):
        for step in range(photos_per_line)[:: -1 if line % 2 else 1]:
            offset = 0.32 * (step - (photos_per_line - 1) / 2) + 0.65j * (line - (lines - 1) / 2)
            position = height * offset * np.exp(1j * np.radians(bearing))
            yaw = bearing + 180 * (line % 2) + rng.normal(0, 2)
            cameras.append(Camera(position.imag, position.real, height + rng.normal(0, 0.3), yaw))
    return cameras


def write_flight(
    directory, site, cameras, get_cars, rng, *, noise=1.0, origin=ORIGIN, start=0, get_overrides=None, **render_options
):
    """Writes a photo for each of `cameras`, showing `get_cars(index)`.

    At a `noise` of 1, GPS has a standard deviation of 1.5 m, the yaw one of 3 degrees plus a bias of 4, and the tilt
    one of 1 degree. `get_overrides(camera)` returns XMP properties that replace the recorded ones.
    """
    directory.mkdir(exist_ok=True)
    for index, camera in enumerate(cameras):
        actual = dataclasses.replace(camera, pitch=camera.pitch + rng.normal(0, noise))
        position = np.array([camera.east, camera.north]) + rng.normal(0, 1.5 * noise, 2)
        properties = {
            "RelativeAltitude": camera.height + rng.normal(0, 0.5 * noise),
            "GimbalYawDegree": camera.yaw + noise * rng.normal(4, 3),
            "GimbalPitchDegree": camera.pitch,
            "GimbalRollDegree": camera.roll,
        }
        write_photo(
            directory / f"DJI_{start + index:04}.JPG",
            site.render(actual, get_cars(index), **render_options),
            format_dji_xmp(**properties | (get_overrides(camera) if get_overrides else {})),
            lonlat=convert_to_lonlat([position], origin)[0],
            seconds=start + 3 * index,
        )
    return directory
