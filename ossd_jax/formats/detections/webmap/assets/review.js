// The review commands: the queue of detections in order of score, the selection, and the edits.

import { getScale, map, toLatLng } from "map_view";
import { data } from "payload";
import { counts, editVehicle, filter, findImage, isCounted, redoEdit, undoEdit, vehicles } from "store";

// The length of a vehicle under review, in CSS pixels.
const TARGET_LENGTH = 100;
const MIN_LENGTH = 40;
const MAX_LENGTH = 300;
/** The length and width of an added vehicle if the image has none of its class: in metres, else in pixels. */
const DEFAULT_SIZE = data.origin ? [4.5, 1.8] : [45, 18];
/** An added vehicle is aligned with a neighbour within this many lengths. */
const NEIGHBOUR_RADIUS = 2;

const originalScores = vehicles.map((vehicle) => vehicle.score);
const queue = [...originalScores.keys()].sort((a, b) => originalScores[a] - originalScores[b]);
let queuePosition = -1;
let selectedIndex = -1;

export function getSelection() {
  const vehicle = vehicles[selectedIndex];
  return vehicle?.isDeleted ? undefined : vehicle;
}

export function selectVehicle(vehicle) {
  selectedIndex = vehicle?.index ?? -1;
}

function centreVehicle({ x, y, length }) {
  const screenLength = length * getScale();
  const keepsZoom = screenLength >= MIN_LENGTH && screenLength <= MAX_LENGTH;
  const zoom = keepsZoom ? map.getZoom() : Math.round(Math.log2(TARGET_LENGTH / length));
  map.setView(toLatLng([x, y]), zoom, { animate: false });
}

function selectQueueEntry(position) {
  queuePosition = position;
  selectedIndex = queue[position] ?? -1;
  if (getSelection()) centreVehicle(getSelection());
}

/** Selects the next counted vehicle that is not reviewed, wrapping around to those that were skipped. */
export function selectNext() {
  const isPending = (index) => isCounted(vehicles[index]) && !vehicles[index].isReviewed;
  const position = queue.findIndex((index, position) => position > queuePosition && isPending(index));
  selectQueueEntry(position >= 0 ? position : queue.findIndex(isPending));
}

export function selectPrevious() {
  const end = queuePosition < 0 ? queue.length : queuePosition;
  const position = queue.findLastIndex((index, position) => position < end && isCounted(vehicles[index]));
  if (position >= 0) selectQueueEntry(position);
}

/** Applies `changes` to the selection. Returns false, and changes nothing, if they move it out of the searched area. */
export function editSelection(changes, options) {
  const imageChange = "x" in changes && { imageIndex: findImage(changes.x, changes.y, getSelection().imageIndex) };
  if (imageChange.imageIndex < 0) return false;
  editVehicle(selectedIndex, { ...changes, ...imageChange }, options);
  return true;
}

/** Applies `changes`, and advances if the selection came from the queue. A click elsewhere does not move the view. */
function resolveSelection(changes) {
  editSelection(changes);
  if (queue[queuePosition] === selectedIndex) selectNext();
  else selectVehicle(undefined);
}

export const confirmSelection = () => resolveSelection({});
export const deleteSelection = () => resolveSelection({ isDeleted: true });
export const reverseSelection = () => editSelection({ angle: getSelection().angle + Math.PI, isFrontKnown: true });
export const cycleClass = () => editSelection({ category: (getSelection().category + 1) % data.categories.length });

const computeMedian = (values) => Float64Array.from(values).sort()[values.length >> 1];

function findNeighbourAngle(x, y, radius) {
  const computeDistance = (vehicle) => Math.hypot(vehicle.x - x, vehicle.y - y);
  const neighbours = counts.vehicles.filter((vehicle) => computeDistance(vehicle) < radius);
  return neighbours.sort((a, b) => computeDistance(a) - computeDistance(b))[0]?.angle ?? 0;
}

/** Adds and selects a vehicle of median size at (`x`, `y`). Returns false if that is outside the searched area. */
export function addVehicle(x, y) {
  const imageIndex = findImage(x, y, getSelection()?.imageIndex);
  if (imageIndex < 0) return false;
  const category = Math.max(filter.categories.indexOf(true), 0);
  const examples = vehicles.filter((vehicle) => vehicle.category === category && vehicle.imageIndex === imageIndex);
  const length = computeMedian(examples.map((vehicle) => vehicle.length)) ?? DEFAULT_SIZE[0];
  const width = computeMedian(examples.map((vehicle) => vehicle.width)) ?? DEFAULT_SIZE[1];
  const angle = findNeighbourAngle(x, y, NEIGHBOUR_RADIUS * length);
  selectedIndex = vehicles.length;
  editVehicle(selectedIndex, { x, y, length, width, angle, category, imageIndex, isFrontKnown: false });
  return true;
}

/** Selects the vehicle at `index` after an undo or a redo, and steps the queue back to it if it has been passed. */
function revealVehicle(index) {
  selectedIndex = index;
  const position = queue.indexOf(index);
  if (position >= 0 && (position < queuePosition || queuePosition < 0)) queuePosition = position;
  const vehicle = vehicles[index];
  if (
    vehicle &&
    !map
      .getBounds()
      .pad(-0.1)
      .contains(toLatLng([vehicle.x, vehicle.y]))
  )
    centreVehicle(vehicle);
}

export const undo = () => revealVehicle(undoEdit());
export const redo = () => revealVehicle(redoEdit());
