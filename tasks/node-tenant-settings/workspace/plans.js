const defaults = {
  theme: { colour: "slate", logo: "default.svg" },
  emails: { enabled: true, footer: "Sent by Acme", retries: 3 },
  webhooks: [],
};

const plans = {
  free: { seats: 3 },
  team: { seats: 25, emails: { retries: 5 }, webhooks: [{ event: "invoice" }] },
};

module.exports = { defaults, plans };
