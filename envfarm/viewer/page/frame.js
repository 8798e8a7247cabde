// What every view has above it: the run's name, the tabs, and anything that the reader must know.
import { h } from "./dom.js";
import { counted, percent } from "./format.js";
import { showHelp } from "./keys.js";
import { link } from "./route.js";
import { toggleTheme } from "./theme.js";
import { status } from "./widgets.js";

const TABS = [["", "Overview"], ["episodes", "Episodes"], ["attention", "Worth a look"], ["details", "Details"], ["compare", "Compare"]];

export function frame({ view, states, state, isCutOff }) {
  const section = { episode: "episodes", group: "episodes" }[view] ?? view;
  const tab = ([name, label], at) =>
    h("a", { href: link(name), "aria-current": name === section && "page", "aria-keyshortcuts": at + 1 }, label);
  const other = states.find((each) => each !== state);
  const { policy } = state.notes.config;
  return [
    h("div.bar",
      h("span.brand", "envfarm"), h("b.run-name", { title: state.name }, state.name), status(state.status),
      h("nav.tabs", { "aria-label": "Views" }, TABS.slice(0, other ? 5 : 4).map(tab)),
      h("span.about.muted", [state.is_report && "report", policy].filter(Boolean).join(" · ")),
      other && h("a.button", { href: link(section, { run: other === states[0] ? null : "other" }), "aria-keyshortcuts": "o" }, "Open ", other.name),
      h("button.button", { onclick: toggleTheme, "aria-label": "Switch between light and dark", "aria-keyshortcuts": "t" }, "◐"),
      h("button.button", { onclick: showHelp, "aria-label": "Keys", "aria-keyshortcuts": "?" }, "?")),
    h("div.notices", { role: "status" }, notices(state, isCutOff).map((text) => text && h("p.notice", text))),
  ];
}

function notices(state, isCutOff) {
  return [
    isCutOff && "The server does not answer. This is what it last said.",
    state.share_read < 1 && `Reading the run: ${percent(state.share_read)}`,
    state.status === "killed" && "This run was killed before it could say so. `envfarm run --resume` goes on with it.",
    state.notes.error && `The run failed: ${state.notes.error}`,
    state.notes.stop_reason && `The run stopped early: ${state.notes.stop_reason}`,
    ...Object.entries(state.unreadable).map(([file, rows]) => `Left out: ${counted(rows, "unreadable row")} of ${file}.`),
    state.left_out,
  ];
}
