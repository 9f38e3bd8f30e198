// Converts edited boxes from map coordinates to the ground and to image pixels.

import { computeCorners, getBoxPoint } from "geometry";
import { data } from "payload";

const EQUATOR_RADIUS = 6378137;
const ECCENTRICITY = Math.sqrt(6.69437999014e-3);
const RADIANS_PER_DEGREE = Math.PI / 180;
const LATITUDE_ITERATIONS = 6;

const wrapDegrees = (degrees) => degrees - 360 * Math.round(degrees / 360);
const computeIsometricCorrection = (latitude) => ECCENTRICITY * Math.atanh(ECCENTRICITY * Math.sin(latitude));

/** Returns the metres per degree of longitude and of latitude at `lat`, on the WGS 84 ellipsoid. */
function computeMetresPerDegree(lat) {
  const curvatureTerm = 1 - (ECCENTRICITY * Math.sin(lat * RADIANS_PER_DEGREE)) ** 2;
  const scale = (EQUATOR_RADIUS * RADIANS_PER_DEGREE) / Math.sqrt(curvatureTerm);
  return [scale * Math.cos(lat * RADIANS_PER_DEGREE), (scale * (1 - ECCENTRICITY ** 2)) / curvatureTerm];
}

/** Inverts the ellipsoidal stereographic projection about `data.origin`, through the conformal sphere. */
function convertToLonLat([x, y]) {
  const [originLon, originLat] = data.origin;
  const origin = originLat * RADIANS_PER_DEGREE;
  const conformalOrigin = Math.atan(Math.sinh(Math.asinh(Math.tan(origin)) - computeIsometricCorrection(origin)));
  const sinOrigin = Math.sin(conformalOrigin);
  const cosOrigin = Math.cos(conformalOrigin);
  const diameter = (2 * computeMetresPerDegree(originLat)[0]) / RADIANS_PER_DEGREE / cosOrigin;
  // The direction of the point from the centre of the sphere, in the local frame of the origin.
  const east = (2 * x) / diameter;
  const north = (-2 * y) / diameter;
  const up = 1 - (x * x + y * y) / diameter ** 2;
  const polar = up * sinOrigin + north * cosOrigin;
  const equatorial = up * cosOrigin - north * sinOrigin;
  const isometricLatitude = Math.asinh(polar / Math.hypot(east, equatorial));
  let latitude = 0;
  for (let iteration = 0; iteration < LATITUDE_ITERATIONS; iteration++) {
    latitude = Math.atan(Math.sinh(isometricLatitude + computeIsometricCorrection(latitude)));
  }
  return [wrapDegrees(originLon + Math.atan2(east, equatorial) / RADIANS_PER_DEGREE), latitude / RADIANS_PER_DEGREE];
}

/** Returns the ground fields of `box`. */
export function convertToGroundBox(box) {
  const [lon, lat] = convertToLonLat([box.x, box.y]);
  const [frontLon, frontLat] = convertToLonLat(getBoxPoint(box, 1, 0));
  const [metresPerLon, metresPerLat] = computeMetresPerDegree(lat);
  const east = wrapDegrees(frontLon - lon) * metresPerLon;
  const north = (frontLat - lat) * metresPerLat;
  const scale = Math.hypot(east, north);
  const bearing = (Math.atan2(east, north) / RADIANS_PER_DEGREE + 360) % 360;
  return { lon, lat, bearing, length_m: box.length * scale, width_m: box.width * scale };
}

/** Returns the (lon, lat) corners of a ground box, anticlockwise from the front right. */
export function computeGroundCorners({ lon, lat, bearing, length_m: length, width_m: width }) {
  const [metresPerLon, metresPerLat] = computeMetresPerDegree(lat);
  const corners = computeCorners({ x: 0, y: 0, length, width, angle: (bearing - 90) * RADIANS_PER_DEGREE });
  return corners.map(([east, south]) => [lon + east / metresPerLon, lat - south / metresPerLat]);
}

/** Evaluates the polynomial that `plane.fit_pixel_polynomial` fitted. */
function convertToPixels({ centre, radius, terms }, [x, y]) {
  const pixel = [0, 0];
  for (const [xPower, yPower, xCoefficient, yCoefficient] of terms) {
    const monomial = ((x - centre[0]) / radius) ** xPower * ((y - centre[1]) / radius) ** yPower;
    pixel[0] += xCoefficient * monomial;
    pixel[1] += yCoefficient * monomial;
  }
  return pixel;
}

/** Returns the pixel fields of `box` in `image`, which are null if its pixel grid is unknown. */
export function convertToPixelBox(box, { pixelPolynomial }) {
  if (!pixelPolynomial) return { x: null, y: null, length: null, width: null, angle: null };
  const [x, y] = convertToPixels(pixelPolynomial, [box.x, box.y]);
  const [frontX, frontY] = convertToPixels(pixelPolynomial, getBoxPoint(box, box.length / 2, 0));
  const [sideX, sideY] = convertToPixels(pixelPolynomial, getBoxPoint(box, 0, box.width / 2));
  const angle = Math.atan2(frontY - y, frontX - x);
  return {
    x,
    y,
    length: 2 * Math.hypot(frontX - x, frontY - y),
    width: 2 * Math.abs((sideY - y) * Math.cos(angle) - (sideX - x) * Math.sin(angle)),
    angle: angle / RADIANS_PER_DEGREE,
  };
}
