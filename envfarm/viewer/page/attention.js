// Worth a look: the signs of a reward that may be wrong.
import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { advantage } from "./group.js";
import { link, taskLink } from "./route.js";
import { episodeTable, stepName, trail } from "./rows.js";
import { card, empty, pageStart, pager, reward, table } from "./widgets.js";

const JUMPS = 50;
const SIGNS = {
  disagreement: ["Tests and judge disagree", "No judge was far from the tests."],
  protected: ["Protected paths were touched", "No grader found a protected path changed."],
};

function flagged(flag, { count: amount, rows }, hasFlags) {
  const [title, none] = SIGNS[flag];
  const all = h("a", { href: link("episodes", { flag }) }, amount > rows.length ? `the latest of ${count(amount)}; see all` : counted(amount, "episode"));
  if (amount) return card(title, all, episodeTable(rows.toReversed()));
  return card(title, null, empty(hasFlags ? none : "This run's rows have no scores or flags, so this is not known."));
}

function jumps(all, total) {
  const start = pageStart(JUMPS, all.length);
  const row = (jump) => {
    const side = (value, episodes, step) =>
      h("td", h("a", { href: taskLink(jump.task, { phase: jump.phase, step }) }, reward(value)), h("span.muted", ` over ${counted(episodes, "episode")}`));
    return h("tr", { "data-key": `${jump.phase} ${jump.task}` },
      h("td.name", h("a", { href: taskLink(jump.task, { phase: jump.phase }), "data-stop": true }, jump.task)),
      h("td.muted", stepName(jump)),
      side(jump.before, jump.episodes_before, `<${jump.step}`), side(jump.after, jump.episodes_after, `>=${jump.step}`),
      h("td.number", advantage(jump.after - jump.before)));
  };
  const note = total > all.length ? `the clearest ${count(all.length)} of ${count(total)}` : total > 0 && `${counted(total, "task")}, the clearest first`;
  return card("A task's reward jumped", note,
    total ? table(["Task", "At", "Before", "After", "#Change"], all.slice(start, start + JUMPS).map(row)) : empty("No task's reward jumped or dropped."),
    pager(start, JUMPS, all.length));
}

export async function attention({ ask }) {
  const data = await ask("overview");
  if (!data.summary) return empty("The episodes are still being read.");
  trail.length = 0;
  return h("div.stack",
    Object.entries(data.flagged).map(([flag, found]) => flagged(flag, found, data.has_flags)),
    jumps(data.jumps, data.jump_count));
}
