// DOM and download helpers. Text from a page's data must reach the DOM only through `textContent`.

const FORMULA_PATTERN = /^'*[=+\-@\t\r]/;
const BYTE_ORDER_MARK = "\ufeff";

export const getElement = (id) => document.getElementById(id);

/** Returns a new `tag` element with `properties`, appended to `parent` unless that is null. */
export function createElement(parent, tag, properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  parent?.append(element);
  return element;
}

/** Returns an attribute `value` as text: empty for null, and JSON for a list or an object. */
export function formatValue(value) {
  if (value === null || value === undefined) return "";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

function formatCsvCell(value) {
  let text = formatValue(value);
  if (typeof value === "string" && FORMULA_PATTERN.test(text)) text = `'${text}`;
  // Semicolons and tabs are quoted too, since a spreadsheet may take either for the separator.
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** Returns `rows`, which are arrays, as CSV. Text that a spreadsheet would evaluate gets a leading apostrophe. */
export function formatCsv(rows) {
  // Without the mark, Excel does not decode UTF-8.
  return BYTE_ORDER_MARK + rows.map((row) => `${row.map(formatCsvCell).join(",")}\n`).join("");
}

/** Saves `content`, a string or an array of strings, as the file `name`. */
export function downloadFile(name, content, mediaType = "application/octet-stream") {
  const href = URL.createObjectURL(new Blob([content].flat(), { type: mediaType }));
  createElement(null, "a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
