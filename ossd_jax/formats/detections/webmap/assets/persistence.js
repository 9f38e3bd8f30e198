// Keeps the edits and the filter in localStorage, so that they survive a reload.

import { getElement } from "dom";
import { data } from "payload";
import { canUndo, filter, getEdits, replaceEdits, subscribe } from "store";

// Some browsers give all local files one storage area, so the key is a hash of this map's content.
const STORAGE_KEY = `ossd-map-${data.id}`;

const serializeState = () => JSON.stringify({ filter, edits: getEdits() });
const INITIAL_STATE = serializeState();
let savedState = INITIAL_STATE;

function readState() {
  try {
    return localStorage.getItem(STORAGE_KEY) ?? INITIAL_STATE;
  } catch {
    return INITIAL_STATE;
  }
}

function restoreState() {
  savedState = readState();
  const state = JSON.parse(savedState);
  Object.assign(filter, state.filter);
  replaceEdits(state.edits);
}

function saveState() {
  const state = serializeState();
  try {
    if (state !== savedState) localStorage.setItem(STORAGE_KEY, state);
    savedState = state;
  } catch {
    // Storage is full or disabled, which the warning below reports.
  }
  getElement("storage-warning").hidden = state === savedState || !canUndo();
}

/** Restores the stored state, saves each change, and follows changes from other tabs. */
export function initPersistence() {
  subscribe(saveState);
  restoreState();
  addEventListener("storage", ({ key }) => key === STORAGE_KEY && restoreState());
  addEventListener("beforeunload", (event) => getElement("storage-warning").hidden || event.preventDefault());
}
