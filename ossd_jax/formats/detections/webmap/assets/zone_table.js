// The sortable zone table and the legend of the zone colours.

import { createElement, getElement } from "dom";
import { showBounds } from "map_view";
import { data } from "payload";
import { publishChange, subscribe } from "store";
import {
  COLOUR_STOPS,
  colourScale,
  formatMetric,
  getSearchedPercentage,
  getZoneColour,
  metrics,
  selectColourMetric,
} from "zone_metrics";

const PAGE_SIZE = 40;
const MIN_ZONES_FOR_SEARCH = 12;
const collator = new Intl.Collator(undefined, { numeric: true });

/** `metric` is null for the name column. */
const order = { metric: metrics[0], isDescending: true };
let rowLimit = PAGE_SIZE;
let indicesByName = [];

function listZones() {
  const query = getElement("zone-search").value.trim().toLowerCase();
  const indices = indicesByName.filter((index) => !query || data.zones[index].name.toLowerCase().includes(query));
  if (!order.metric) return order.isDescending ? indices.reverse() : indices;
  const values = data.zones.map((_, index) => order.metric.getValue(index));
  const sign = order.isDescending ? -1 : 1;
  // Zones with no value come last in either direction.
  return indices.sort((a, b) => (values[a] === null) - (values[b] === null) || sign * (values[a] - values[b]));
}

function describeCoverage(index) {
  const { imageIndex } = data.zones[index];
  if (metrics[0].getValue(index) === null) return "not searched";
  const percentage = getSearchedPercentage(index);
  return [data.images[imageIndex]?.name, percentage < 100 && `${percentage}% searched`].filter(Boolean).join(", ");
}

function createRow(index) {
  const { name, bounds } = data.zones[index];
  const row = createElement(null, "tr", { onclick: () => bounds && showBounds(bounds, 24) });
  const header = createElement(row, "th", { scope: "row" });
  createElement(header, "button", { textContent: name });
  createElement(header, "small", { textContent: describeCoverage(index) });
  if (colourScale.metric) header.style.setProperty("--colour", getZoneColour(index));
  for (const metric of metrics) createElement(row, "td", { textContent: formatMetric(metric, index) });
  return row;
}

function renderTable() {
  const indices = listZones();
  getElement("zone-rows").replaceChildren(...indices.slice(0, rowLimit).map(createRow));
  getElement("zone-more").hidden = indices.length <= rowLimit;
  [null, ...metrics].forEach((metric, column) => {
    const direction = order.isDescending ? "descending" : "ascending";
    getElement("zone-header").cells[column].setAttribute("aria-sort", metric === order.metric ? direction : "none");
  });
  getElement("legend").hidden = !colourScale.metric;
  getElement("legend-max").textContent = colourScale.metric?.format(colourScale.max) ?? "";
}

function sortBy(metric) {
  order.isDescending = metric === order.metric ? !order.isDescending : metric !== null;
  order.metric = metric;
  renderTable();
}

function initColourControl() {
  const select = getElement("zone-colour");
  const options = metrics.filter((metric) => metric.legend).reverse();
  for (const textContent of [...options.map((metric) => metric.legend), "No colour"]) {
    createElement(select, "option", { textContent });
  }
  select.hidden = !options.length;
  select.onchange = () => {
    selectColourMetric(options[select.selectedIndex]);
    publishChange();
  };
  selectColourMetric(options[0]);
  getElement("legend-ramp").style.background = `linear-gradient(to right, ${COLOUR_STOPS})`;
}

export function initZoneTable() {
  if (!data.zones.length) return;
  indicesByName = [...data.zones.keys()].sort((a, b) => collator.compare(data.zones[a].name, data.zones[b].name));
  for (const metric of [null, ...metrics]) {
    const header = createElement(getElement("zone-header"), "th", { scope: "col" });
    createElement(header, "button", { textContent: metric?.label ?? "Zone", onclick: () => sortBy(metric) });
  }
  getElement("zones").hidden = false;
  getElement("zone-search").hidden = data.zones.length < MIN_ZONES_FOR_SEARCH;
  getElement("zone-search").oninput = renderTable;
  getElement("zone-more").onclick = () => {
    rowLimit += PAGE_SIZE;
    renderTable();
  };
  initColourControl();
  subscribe(renderTable);
}
