const { merge } = require("./merge");
const { defaults, plans } = require("./plans");

function settingsFor(plan, overrides = {}) {
  if (!plans[plan]) throw new RangeError(`unknown plan: ${plan}`);
  return merge(merge({ ...defaults }, plans[plan]), overrides);
}

module.exports = { settingsFor };
