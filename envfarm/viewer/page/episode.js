// One episode: its transcript beside its grades and its diff.
import { diff } from "./diff.js";
import { h } from "./dom.js";
import { count, counted, fixed, seconds } from "./format.js";
import { grades } from "./grades.js";
import { advantage, ranked } from "./group.js";
import { link, taskLink } from "./route.js";
import { outcome, stepName, trail } from "./rows.js";
import { prompt, shellCommand, turns } from "./turns.js";
import { card, empty, flags, holdsSought, verdict } from "./widgets.js";

const TURNS = 100;
const SIBLINGS = 12;

function siblings(rows, own, text) {
  const place = rows.findIndex((row) => row.id === own.id);
  const sibling = (row, at) =>
    h("a.button", {
      href: link("episode", { text }, row.id),
      title: row.id,
      "aria-current": at === place && "true",
      "aria-keyshortcuts": { [place - 1]: "[", [place + 1]: "]" }[at],
    }, row.reward === null ? "error" : [verdict(row.reward), " ", fixed(row.reward)]);
  const start = Math.max(0, Math.min(place - SIBLINGS / 2, rows.length - SIBLINGS));
  const more = (amount) => amount > 0 && h("span.muted", `+${amount}`);
  return rows.length > 1 && [
    h("a.button", { href: link("group", { text }, own.group), "aria-keyshortcuts": "g" }, "Side by side"),
    more(start), rows.map(sibling).slice(start, start + SIBLINGS), more(rows.length - start - SIBLINGS),
  ];
}

function neighbours(id) {
  const place = trail.findIndex((each) => each.id === id);
  const step = (label, key, to) => h("a.button", { href: trail[to]?.href, "aria-keyshortcuts": trail[to] && key }, label);
  return place >= 0 && trail.length > 1 && h("span.pager",
    h("span.muted", `${place + 1} of ${trail.length} listed`), step("Previous", "p", place - 1), step("Next", "n", place + 1));
}

function title(row, rows) {
  const fact = (name, value) => h("span", name, " ", h("b", value));
  const own = rows.find((each) => each.id === row.id);
  return h("div.title",
    h("h1", h("a.plain", { href: taskLink(row.task) }, row.task)), outcome(row), flags(row),
    h("div.facts.muted.below",
      h("span.mono", row.id), h("span", stepName(row)), fact("reward", fixed(row.reward)),
      row.training_reward !== null && row.training_reward !== row.reward && fact("after penalties", fixed(row.training_reward)),
      rows.length > 1 && row.reward !== null && h("span", "advantage ", advantage(own?.advantage)),
      fact("tokens", count(row.sampled_tokens)),
      row.retries > 0 && fact("retries", row.retries),
      Object.entries(row.seconds).map(([stage, spent]) => fact(stage, seconds(spent)))));
}

export async function episode({ ask, state, id, query }) {
  const found = await ask("episode", { id });
  if (!found) return empty(`There is no episode ${id} in this ${state.is_report ? "report" : "run"}.`);
  const { row, missing } = found;
  const rows = ranked(await ask("group", { id: row.group }), state.notes.config);
  const wanted = Number(query.turn ?? found.turns?.findIndex((turn) => holdsSought(JSON.stringify(turn))));
  return h("div.episode", { "data-settled": true }, title(row, rows),
    h("nav.siblings", { "aria-label": "Other episodes" }, siblings(rows, row, query.text), neighbours(id)),
    h("div.columns",
      h("div.stack", missing ? card("Transcript", null, empty(missing)) : [
        card("Prompt", null, prompt(found)),
        card("Transcript", `${counted(row.turns, "turn")}; pick a number for a shell before that turn`, turns(found, { isPage: true, most: TURNS, wanted })),
      ]),
      h("div.stack", card("Grades", null, grades(found)), !missing && [
        card("Diff", null, diff(found.diff)),
        card("Shell", "rebuilds this episode's VM", shellCommand(found.shell, "c")),
      ])));
}
