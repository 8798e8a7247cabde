// The list of episodes, with its filters.
import { h } from "./dom.js";
import { count, counted } from "./format.js";
import { changed, go, link } from "./route.js";
import { episodeTable, trail } from "./rows.js";
import { MOST_MATCHES, endSearch, pauseSearch, searchFor } from "./search.js";
import { CHOICES, PAGE, pageOf } from "./selection.js";
import { empty, meter, pageStart, pager } from "./widgets.js";

const FILTERS = ["text", "task", "step", "reward", "phase", "status", "flag", "cause"];
const HINTS = { text: "in turns, grades and diffs", task: "name or glob*", step: "3, 3..9", reward: "<1, 0.5.." };

// What is typed into one field at a sitting is one entry in the history.
let typingIn = null;

export async function episodes({ ask, state, query }) {
  const filters = Object.fromEntries(FILTERS.filter((name) => query[name]).map((name) => [name, query[name]]));
  const view = { sort: query.sort ?? "", offset: pageStart(PAGE) };
  if (!filters.text) endSearch();
  const search = filters.text && (await searchFor(ask, { ...filters, run: query.run ?? "" }, state));
  const page = search ? { ...pageOf(search.rows, view), refused: search.refused } : await ask("episodes", { ...filters, ...view });
  trail.length = 0;
  return h("div.episodes", form(filters, page.refused),
    page.refused ? h("p.notice.bad", { role: "alert" }, page.refused) : results(page, search, state));
}

function form(filters, refused) {
  const field = (name) => {
    const value = filters[name] ?? "";
    const oninput = ({ target }) => {
      go(changed({ [name]: target.value, page: null }), { replace: typingIn === name });
      typingIn = name in HINTS ? name : null;
    };
    const shared = { name, value, oninput, onblur: () => (typingIn = null), "aria-invalid": refused?.startsWith(`${name}:`) && "true" };
    const choices = name in CHOICES && [...new Set(["", ...CHOICES[name], value])];
    return h(`label.${name}-field`, h("span.muted", name),
      choices
        ? h("select", shared, choices.map((choice) => h("option", { value: choice }, choice || "any")))
        : h("input", { ...shared, placeholder: HINTS[name], autocomplete: "off", spellcheck: "false" }));
  };
  return h("div.filters", { role: "search" },
    FILTERS.slice(0, -1).map(field),
    filters.cause && h("a.button", { href: changed({ cause: null, page: null }) }, "One cause ✕"),
    h("a.button", { href: Object.keys(filters).length ? link("episodes") : null }, "Clear"));
}

function progress(search) {
  if (search.cursor >= search.of) return null;
  const reached = `searched ${count(search.cursor)} of ${count(search.of)}`;
  if (search.rows.length >= MOST_MATCHES) return h("span.muted", `${reached}; narrow the search to see the rest`);
  return h("span.progress", meter(search.cursor / search.of), h("span.muted", reached),
    h("button.button", { onclick: () => pauseSearch(!search.isPaused), "aria-keyshortcuts": "s" }, search.isPaused ? "Go on" : "Stop"));
}

function results({ total, offset, rows }, search, state) {
  const none = search?.cursor < search?.of ? "No match yet." : state.episodes ? "No episode passes these filters." : "No episode yet.";
  return h("section.card",
    h("div.card-head", h("h2", { "aria-live": "polite" }, counted(total, "episode")), search && progress(search), pager(offset, PAGE, total)),
    rows.length ? episodeTable(rows, { canSort: true }) : empty(none),
    rows.length > 30 && pager(offset, PAGE, total));
}
