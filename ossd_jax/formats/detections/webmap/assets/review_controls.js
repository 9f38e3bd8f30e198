// Binds the review commands to the toolbar, the keyboard and the pointer.

import { getElement } from "dom";
import { raiseImage } from "imagery_layer";
import { map } from "map_view";
import { data, formatCategory } from "payload";
import * as review from "review";
import { createSelectionOverlay } from "selection";
import { canRedo, canUndo, counts, getEdits, replaceEdits, subscribe } from "store";
import { pickVehicle } from "vehicle_layer";
import { formatCount } from "zone_metrics";

const OUTSIDE_MESSAGE = "That position is outside the searched area.";
/** As a fraction of the vehicle's width. */
const MOVE_STEP = 0.1;
const ROTATION_STEP = Math.PI / 60;
const SHIFT_FACTOR = 5;
const ARROW_DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const ROTATION_DIRECTIONS = { q: -1, e: 1 };

const state = { isReviewing: false, isAdding: false, pointer: null, message: "" };
const hasSelection = () => Boolean(review.getSelection());
const showSelection = createSelectionOverlay((changes) => runAction(() => review.editSelection(changes)));

function discardEdits() {
  if (confirm(`Discard all edits (${formatCount(getEdits().length)})? This cannot be undone.`)) replaceEdits([]);
}

function toggleAdding() {
  state.isAdding = !state.isAdding;
  review.selectVehicle(undefined);
}

/** Keyed by the id of a toolbar button. */
const COMMANDS = {
  previous: { keys: ["p"], run: review.selectPrevious },
  next: { keys: ["n"], run: review.selectNext },
  confirm: { keys: ["enter", " "], run: review.confirmSelection, isEnabled: hasSelection },
  delete: { keys: ["d", "delete", "backspace"], run: review.deleteSelection, isEnabled: hasSelection },
  reverse: { keys: ["r"], run: review.reverseSelection, isEnabled: hasSelection },
  reclassify: { keys: ["c"], run: review.cycleClass, isEnabled: hasSelection },
  add: { keys: [], run: toggleAdding },
  undo: { keys: ["z", "ctrl+z"], run: review.undo, isEnabled: canUndo },
  redo: { keys: ["y", "ctrl+y", "ctrl+shift+z"], run: review.redo, isEnabled: canRedo },
  discard: { keys: [], run: discardEdits, isEnabled: canUndo },
};

function describeState(pendingCount) {
  const vehicle = review.getSelection();
  if (state.message) return state.message;
  if (state.isAdding) return "Click or tap the centre of the vehicle to add.";
  if (!vehicle) return pendingCount ? "Select a vehicle, or go to the next." : "Nothing is left to review.";
  const status = vehicle.isReviewed ? "reviewed" : `score ${vehicle.score.toFixed(2)}`;
  return `${formatCategory(vehicle.category)}, ${status}`;
}

function renderControls() {
  if (!state.isReviewing) return;
  const pendingCount = counts.vehicles.reduce((count, vehicle) => count + !vehicle.isReviewed, 0);
  getElement("review-status").textContent = describeState(pendingCount);
  getElement("review-progress").textContent =
    `${formatCount(counts.vehicles.length - pendingCount)} of ${formatCount(counts.vehicles.length)} reviewed`;
  for (const [id, { isEnabled }] of Object.entries(COMMANDS)) getElement(id).disabled = isEnabled?.() === false;
  getElement("add").setAttribute("aria-pressed", state.isAdding);
  document.body.classList.toggle("adding", state.isAdding);
  showSelection(review.getSelection());
  // Overlapping photos are not aligned exactly, so a box fits only the photo that it was detected in.
  raiseImage(review.getSelection()?.imageIndex);
}

/** Runs `action`, which returns false if it rejects a position. */
function runAction(action) {
  state.message = action() === false ? OUTSIDE_MESSAGE : "";
  if (hasSelection()) state.isAdding = false;
  renderControls();
}

function cancelSelection() {
  state.isAdding = false;
  review.selectVehicle(undefined);
}

function toggleReview() {
  runAction(cancelSelection);
  state.isReviewing = document.body.classList.toggle("reviewing");
  getElement("review").setAttribute("aria-pressed", state.isReviewing);
  getElement("review").textContent = state.isReviewing ? "Done" : "Review";
  map.closePopup().invalidateSize({ animate: false });
  if (!state.isReviewing) return;
  runAction(review.selectNext);
  map.getContainer().focus();
}

/** Returns the changes to the selection that `key` stands for, if any. */
function getKeyChanges(key, stepCount) {
  const { x, y, width, angle } = review.getSelection();
  if (key in ARROW_DIRECTIONS) {
    const [right, down] = ARROW_DIRECTIONS[key].map((sign) => sign * stepCount * MOVE_STEP * width);
    return { x: x + right, y: y + down };
  }
  if (key in ROTATION_DIRECTIONS) return { angle: angle + ROTATION_DIRECTIONS[key] * stepCount * ROTATION_STEP };
  if (data.categories[key - 1]) return { category: key - 1 };
}

function findKeyAction(event) {
  const modifier = event.ctrlKey || event.metaKey ? `ctrl+${event.shiftKey ? "shift+" : ""}` : "";
  const key = modifier + event.key.toLowerCase();
  if (["enter", " "].includes(key) && event.target.matches("button, summary, select, [type=checkbox]")) return;
  if (key in ARROW_DIRECTIONS && event.target.matches("input, select")) return;
  const command = Object.values(COMMANDS).find(({ keys }) => keys.includes(key));
  // A held key must not delete or confirm vehicles that the reviewer has not seen.
  if (command?.isEnabled === hasSelection && event.repeat) return () => {};
  if (command) return () => command.isEnabled?.() === false || command.run();
  if (key === "escape") return cancelSelection;
  if (key === "a" && !event.repeat) {
    const { lng, lat } = state.pointer ? map.containerPointToLatLng(state.pointer) : map.getCenter();
    return () => review.addVehicle(lng, lat);
  }
  const changes = hasSelection() && getKeyChanges(key, event.shiftKey ? SHIFT_FACTOR : 1);
  if (changes) return () => review.editSelection(changes, { merge: event.repeat });
}

function handleKey(event) {
  if (!state.isReviewing || event.altKey || event.target.type === "search") return;
  const action = findKeyAction(event);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  runAction(action);
}

function handleMapClick({ latlng: { lng, lat } }) {
  if (!state.isReviewing) return;
  runAction(() => (state.isAdding ? review.addVehicle(lng, lat) : review.selectVehicle(pickVehicle(lng, lat))));
}

export function initReviewControls() {
  if (data.dates) return;
  for (const [id, { run }] of Object.entries(COMMANDS)) {
    getElement(id).onclick = ({ detail: clickCount }) => {
      runAction(run);
      // If a clicked button kept the focus, Enter would press it again.
      if (clickCount) map.getContainer().focus();
    };
  }
  Object.assign(getElement("review"), { onclick: toggleReview, hidden: false });
  // The capture phase precedes Leaflet's handler, which pans with the arrow keys.
  addEventListener("keydown", handleKey, { capture: true });
  map.on("click", handleMapClick);
  map.on("mousemove", ({ containerPoint }) => (state.pointer = containerPoint));
  map.on("mouseout", () => (state.pointer = null));
  subscribe(renderControls);
}
