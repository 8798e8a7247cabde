// Small parts that several views share.
import { h } from "./dom.js";
import { count, counted, fixed } from "./format.js";
import { changed, current } from "./route.js";

export const FLAGS = { disagreement: "tests and judge disagree", protected: "protected path touched" };

const SIGNS = {
  finished: ["good", "✓"], running: ["live", "●"], truncated: ["warn", "◐"], stopped: ["warn", "■"],
  interrupted: ["warn", "■"], error: ["bad", "✕"], failed: ["bad", "✕"], killed: ["bad", "✕"],
};
const FOLD_LINES = 18;
const FOLD_CHARS = 3000;

export function card(title, aside, ...body) {
  return h("section.card", { "data-key": title },
    h("div.card-head", h("h2", title), aside && h("span.muted", aside)), body);
}

export function empty(...message) {
  return h("p.empty", message);
}

export function status(name, label = name) {
  const [tone, sign] = Object.hasOwn(SIGNS, name) ? SIGNS[name] : ["warn", "?"];
  return h(`span.status.${name === "finished" ? "quiet" : tone}`, h(`span.${tone}`, { "aria-hidden": "true" }, sign), " ", label);
}

export function flags(row) {
  return row.flags.map((flag) => h("span.tag.warn", { title: FLAGS[flag] }, "⚑ ", flag));
}

export function meter(share) {
  const width = `${100 * (Number(share) || 0)}%`;
  return h("span.meter", { "aria-hidden": "true" }, h("span", { style: { width } }));
}

export function reward(value) {
  return value == null ? h("span.muted", "–") : h("span.reward", meter(value), fixed(value));
}

export function verdict(value) {
  const [tone, sign, word] = value === 1 ? ["good", "✓", "passed"] : value ? ["warn", "◐", "partly"] : ["bad", "✕", "failed"];
  return h(`span.verdict.${tone}`, { role: "img", "aria-label": word }, sign);
}

export function tile(label, value, note, href) {
  return h(`${href ? "a" : "div"}.tile`, { href, "data-key": label },
    h("span.muted", label), h("strong", value), h("span.muted", note));
}

/** A heading that starts with `#` is that of a column of numbers. */
export function table(headings, rows) {
  const heading = (name) =>
    name instanceof Node ? name : h(name.startsWith("#") ? "th.number" : "th", name.replace("#", ""));
  return h("div.scrolls", h("table", h("thead", h("tr", headings.map(heading))), h("tbody", rows)));
}

export function pageStart(size, total = Infinity) {
  const page = Math.min(Math.trunc(Number(current().query.page)) || 1, Math.ceil(total / size), 1e9);
  return Math.max(0, page - 1) * size;
}

export function pager(start, size, total) {
  if (total <= size) return null;
  const page = start / size + 1;
  const step = (label, key, to, isThere) =>
    h("a.button", isThere ? { href: changed({ page: to > 1 ? to : null }), "aria-keyshortcuts": key } : {}, label);
  return h("nav.pager", { "aria-label": "Pages" },
    h("span.muted", `${count(start + 1)}–${count(Math.min(total, start + size))} of ${count(total)}`),
    step("Previous", "[", page - 1, page > 1), step("Next", "]", page + 1, start + size < total));
}

/** A button that gives way to what `make` returns. */
export function unfold(label, make) {
  const onclick = ({ currentTarget }) => {
    const made = make();
    currentTarget.replaceWith(made);
    made.tabIndex = -1;
    made.focus({ preventScroll: true });
  };
  return h("button.unfold", { onclick }, label);
}

/** The text, with what the URL says was searched for marked. */
export function marked(text) {
  const sought = current().query.text;
  if (!sought) return text;
  const pieces = text.split(new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  return pieces.map((piece, at) => (at % 2 ? h("mark", piece) : piece));
}

export function holdsSought(text) {
  const sought = current().query.text;
  return Boolean(sought) && text.toLowerCase().includes(sought.toLowerCase());
}

/** Text of any length. The middle of a long one is folded, as its end often matters most. */
export function block(text, kind = "mono") {
  const pre = (part) => h(`pre.${kind}`, marked(part));
  const head = text.slice(0, FOLD_CHARS).split("\n").slice(0, FOLD_LINES).join("\n");
  const tail = text.slice(-FOLD_CHARS / 3).split("\n").slice(-FOLD_LINES / 3).join("\n");
  const middle = text.slice(head.length, text.length - tail.length);
  if (middle.length < FOLD_CHARS / 6 || holdsSought(middle)) return pre(text);
  const more = unfold(`Show ${counted(middle.length, "more character")}`, () => h("code", middle));
  return h(`pre.${kind}`, marked(head), more, marked(tail));
}

export function folded(title, isOpen, ...body) {
  return h("details", { open: isOpen }, h("summary", title), body);
}
