function merge(base, extra) {
  for (const key in extra) {
    if (typeof extra[key] === "object" && base[key]) {
      merge(base[key], extra[key]);
    } else {
      base[key] = extra[key] || base[key];
    }
  }
  return base;
}

module.exports = { merge };
