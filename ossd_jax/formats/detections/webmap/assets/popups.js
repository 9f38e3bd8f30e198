// Shows the fields of the vehicle or the zone at a click.

import { createElement, formatValue } from "dom";
import { map } from "map_view";
import { data, formatCategory } from "payload";
import { createVehicleRecord } from "records";
import { findZones, subscribe } from "store";
import { pickVehicle } from "vehicle_layer";
import { formatMetric, metrics } from "zone_metrics";

const HIDDEN_FIELDS = new Set(["x", "y", "length", "width", "angle", "lon", "lat", "front_known", data.categoryField]);

function appendTable(parent, heading, entries) {
  createElement(parent, "h3", { textContent: heading });
  const table = createElement(parent, "table");
  for (const [name, value] of entries.filter(([, value]) => value !== null && value !== false)) {
    const row = createElement(table, "tr");
    createElement(row, "th", { textContent: name });
    createElement(row, "td", { textContent: formatValue(value) });
  }
}

function listZoneEntries(index) {
  const { fields, sourceFields } = data.zoneTable;
  return [
    ...metrics.map((metric) => [metric.legend ?? metric.label, formatMetric(metric, index)]),
    ...sourceFields.map((name) => [name, fields[name][index]]).filter(([, value]) => value !== data.zones[index].name),
  ];
}

function openPopup({ latlng }) {
  if (document.body.classList.contains("reviewing")) return;
  const content = createElement(null, "div");
  const vehicle = pickVehicle(latlng.lng, latlng.lat);
  if (vehicle) {
    const entries = Object.entries(createVehicleRecord(vehicle)).filter(([name]) => !HIDDEN_FIELDS.has(name));
    appendTable(content, formatCategory(vehicle.category), entries);
  } else {
    for (const index of findZones(latlng.lng, latlng.lat)) {
      appendTable(content, data.zones[index].name, listZoneEntries(index));
    }
  }
  if (content.childElementCount) map.openPopup(content, latlng, { minWidth: 180, maxHeight: 0.6 * map.getSize().y });
}

export function initPopups() {
  map.on("click", openPopup);
  subscribe(() => map.closePopup());
}
