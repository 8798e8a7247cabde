// Runs the script on standard input. `show` prints a value as JSON, with its keys in order.
const { readFileSync } = require("node:fs");
const { settingsFor } = require("/workspace/settings.js");

function sorted(value) {
  if (Array.isArray(value)) return value.map(sorted);
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(Object.keys(value).sort().map((key) => [key, sorted(value[key])]));
}

const show = (value) => console.log(JSON.stringify(sorted(value)));
new Function("settingsFor", "show", readFileSync(0, "utf8"))(settingsFor, show);
