// The data that the Python package embeds in the page. Positions are in map coordinates: x right, y down.

import { getElement } from "dom";

export const data = JSON.parse(getElement("data").textContent);
getElement("data").remove();

/** Returns the display name of a class or a change: "Small vehicle" for `small_vehicle`. */
export const formatCategory = (category) =>
  data.categories[category].name.replaceAll("_", " ").replace(/^./u, (letter) => letter.toUpperCase());
