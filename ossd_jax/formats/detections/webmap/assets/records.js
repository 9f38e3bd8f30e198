// The current vehicles and zones as table rows, with the fields of the files that `ossd` writes.

import { convertToGroundBox, convertToPixelBox } from "coordinates";
import { data } from "payload";
import { getCategoryCounts, getDensity, getOccupancy, getVehicleCount } from "zone_metrics";

const DECIMALS = { lon: 8, lat: 8, length_m: 3, width_m: 3 };
const UNKNOWN_GROUND_BOX = { lon: null, lat: null, bearing: null, length_m: null, width_m: null };
const REVIEW_FIELDS = data.dates ? [] : ["reviewed", "front_known"];

export const vehicleFields = [...new Set([...data.fieldNames, ...REVIEW_FIELDS])];

export const roundNumber = (value, decimals) =>
  value === null ? null : Math.round(value * 10 ** decimals) / 10 ** decimals;

function computeGeometryFields(vehicle) {
  const image = data.images[vehicle.imageIndex];
  const fields = convertToPixelBox(vehicle, image);
  Object.assign(fields, image.isOnGround ? convertToGroundBox(vehicle) : UNKNOWN_GROUND_BOX);
  for (const [name, value] of Object.entries(fields)) fields[name] = roundNumber(value, DECIMALS[name] ?? 2);
  if (image.isOnGround) fields.bearing %= 360;
  return fields;
}

/** Returns the `vehicleFields` of `vehicle`. Values that no edit affected are those of the input. */
export function createVehicleRecord(vehicle) {
  const record = {};
  for (const name of vehicleFields) record[name] = data.fields[name]?.[vehicle.index] ?? null;
  record.image = data.images[vehicle.imageIndex].name;
  record[data.categoryField] = data.categories[vehicle.category].name;
  if (data.dates) return record;
  record.score = vehicle.score;
  record.front_score = vehicle.frontScore;
  record.reviewed = vehicle.isReviewed;
  record.front_known = vehicle.isFrontKnown;
  if (vehicle.isMoved) {
    Object.assign(record, computeGeometryFields(vehicle));
    if (data.zones.length) record.zone = vehicle.zoneIndices.map((index) => data.zones[index].name).join("; ") || null;
  }
  return record;
}

/** Returns the attributes of the zone at `index`, with its current counts. */
export function createZoneRecord(index) {
  const { fields, liveFields } = data.zoneTable;
  const record = Object.fromEntries(Object.entries(fields).map(([name, values]) => [name, values[index]]));
  if (!liveFields) return record;
  const count = getVehicleCount(index);
  record[liveFields.vehicles] = count;
  getCategoryCounts(index).forEach((value, category) => {
    record[liveFields.classes[category]] = count === null ? null : value;
  });
  record[liveFields.density] = roundNumber(getDensity(index), 2);
  if (liveFields.occupancy) record[liveFields.occupancy] = roundNumber(getOccupancy(index), 3);
  return record;
}
