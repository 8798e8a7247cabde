const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

// Returns a new value, and changes neither argument.
function merge(base, extra) {
  if (Array.isArray(extra)) return extra.map((item) => merge(undefined, item));
  if (!isObject(extra)) return extra;
  const result = isObject(base) ? merge(undefined, base) : {};
  for (const [key, value] of Object.entries(extra)) {
    if (key === "__proto__" || value === undefined) continue;
    result[key] = merge(Object.hasOwn(result, key) ? result[key] : undefined, value);
  }
  return result;
}

module.exports = { merge };
