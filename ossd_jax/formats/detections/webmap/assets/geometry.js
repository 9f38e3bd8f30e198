// Plane geometry in map coordinates. A box is {x, y, length, width, angle}, with the angle clockwise from +x.

/** Returns the point that is `forward` of the centre of `box` and `sideways` to its right. */
export function getBoxPoint({ x, y, angle }, forward, sideways) {
  const cos = Math.cos(angle);
  const sin = Math.sin(angle);
  return [x + forward * cos - sideways * sin, y + forward * sin + sideways * cos];
}

/** Returns the corners of `box`: front right, front left, rear left, rear right. */
export function computeCorners(box) {
  const forward = box.length / 2;
  const sideways = box.width / 2;
  return [
    getBoxPoint(box, forward, sideways),
    getBoxPoint(box, forward, -sideways),
    getBoxPoint(box, -forward, -sideways),
    getBoxPoint(box, -forward, sideways),
  ];
}

/** Returns a triangle inside `box`, with its tip on the front edge. */
export function computeArrowhead(box) {
  const base = box.length / 2 - 0.45 * Math.min(box.length, box.width);
  const sideways = 0.35 * box.width;
  return [getBoxPoint(box, box.length / 2, 0), getBoxPoint(box, base, sideways), getBoxPoint(box, base, -sideways)];
}

/** Returns the distance from (`x`, `y`) to `box`, which is 0 inside it. */
export function computeDistanceToBox(box, x, y) {
  const [forward, sideways] = getBoxPoint({ x: 0, y: 0, angle: -box.angle }, x - box.x, y - box.y);
  return Math.hypot(Math.max(Math.abs(forward) - box.length / 2, 0), Math.max(Math.abs(sideways) - box.width / 2, 0));
}

/** Returns whether `rings`, which are arrays of points, contain (`x`, `y`) by the even-odd rule. */
export function containsPoint(rings, x, y) {
  let isInside = false;
  for (const ring of rings) {
    for (let index = 1; index < ring.length; index++) {
      const [x0, y0] = ring[index - 1];
      const [x1, y1] = ring[index];
      if (y0 > y !== y1 > y && x < x0 + ((y - y0) * (x1 - x0)) / (y1 - y0)) isInside = !isInside;
    }
  }
  return isInside;
}

/** Returns the [left, top, right, bottom] of `points`. */
export const computeBounds = (points) =>
  points.reduce(
    ([left, top, right, bottom], [x, y]) => [
      Math.min(left, x),
      Math.min(top, y),
      Math.max(right, x),
      Math.max(bottom, y),
    ],
    [Infinity, Infinity, -Infinity, -Infinity],
  );

/** Returns whether two [left, top, right, bottom] rectangles are within `margin` of each other. */
export const boundsIntersect = (a, b, margin = 0) =>
  a[0] - margin <= b[2] && b[0] - margin <= a[2] && a[1] - margin <= b[3] && b[1] - margin <= a[3];
