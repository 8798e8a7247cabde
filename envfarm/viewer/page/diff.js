// Coloured diffs: of a submission, and of one edit.
import { h } from "./dom.js";
import { counted } from "./format.js";
import { holdsSought, marked, unfold } from "./widgets.js";

const FIRST_LINES = 200;
const MORE_LINES = 5000;
const FIRST_FILES = 30;
const LINE_CHARS = 2000;
const KINDS = { "+": "added", "-": "removed", " ": "same" };

function sharedEnds(a, b) {
  let [start, end] = [0, 0];
  const most = Math.min(a.length, b.length);
  while (start < most && a[start] === b[start]) start++;
  while (end < most - start && a.at(-1 - end) === b.at(-1 - end)) end++;
  return [start, end];
}

/** Where as many lines are added as were removed, notes the words of each that changed. */
function pairUp(lines) {
  for (const { 1: gone, 2: come, index } of lines.map((line) => line.sign || " ").join("").matchAll(/(-+)(\+*)/g)) {
    for (let at = index; gone.length === come.length && at < index + gone.length; at++) {
      const pair = [lines[at], lines[at + gone.length]];
      if (pair.some((line) => line.text.length > LINE_CHARS)) continue;
      const words = pair.map((line) => line.text.match(/[\p{L}\p{N}_]+|./gsu) ?? []);
      const [start, end] = sharedEnds(...words);
      if (!(start + end)) continue;
      words.forEach((each, side) => {
        const cut = each.length - end;
        pair[side].parts = [each.slice(0, start), each.slice(start, cut), each.slice(cut)].map((part) => part.join(""));
      });
    }
  }
  return lines;
}

function content({ text, parts }) {
  if (holdsSought(text)) return marked(text);
  if (parts) return [parts[0], h("code.changed", parts[1]), parts[2]];
  if (text.length <= LINE_CHARS) return text;
  const rest = text.slice(LINE_CHARS);
  return [text.slice(0, LINE_CHARS), unfold(`Show ${counted(rest.length, "more character")}`, () => h("code", rest))];
}

function drawn(lines, most = FIRST_LINES) {
  const line = (each) =>
    h(`div.diff-line.${KINDS[each.sign] ?? "meta"}`,
      h("span.line-number", each.number), h("span.sign", each.sign), h("code", content(each)));
  const rest = lines.slice(most);
  return h("div.diff", lines.slice(0, most).map(line),
    rest.length > 0 && unfold(`Show more of ${counted(rest.length, "line")}`, () => drawn(rest, MORE_LINES)));
}

export function edit(old, fresh) {
  const [before, after] = [old, fresh].map((text) => (text ? text.split("\n") : []));
  const [start, end] = sharedEnds(before, after);
  const signed = (sign, texts) => texts.map((text) => ({ sign, text }));
  return drawn(pairUp([
    ...signed(" ", before.slice(0, start)),
    ...signed("-", before.slice(start, before.length - end)),
    ...signed("+", after.slice(start, after.length - end)),
    ...signed(" ", before.slice(before.length - end)),
  ]));
}

function parse(unified) {
  const files = [];
  let number = null;
  for (const text of unified.replace(/\n$/, "").split("\n")) {
    if (text.startsWith("diff --git ") || !files.length) {
      const both = text.replace("diff --git ", "");
      files.push({ name: both.slice(0, Math.floor(both.length / 2)).replace(/^("?)a\//, "$1"), lines: [] });
      number = null;
      if (both !== text) continue;
    }
    const { lines } = files.at(-1);
    const hunk = text.match(/^@@ -[\d,]+ \+(\d+)/);
    if (hunk) number = Number(hunk[1]);
    if (number !== null && text[0] in KINDS) {
      lines.push({ sign: text[0], text: text.slice(1), number: text[0] === "-" ? null : number++ });
    } else if (!/^(---|\+\+\+) /.test(text)) lines.push({ text });
  }
  return files;
}

function listed(files) {
  const file = ({ name, lines }) => {
    const amount = (sign) => lines.filter((line) => line.sign === sign).length;
    return h("details.file", { open: true },
      h("summary", h("span.mono", name), h("span.good", `+${amount("+")}`), h("span.bad", `−${amount("-")}`)),
      drawn(pairUp(lines)));
  };
  const rest = files.slice(FIRST_FILES);
  return h("div.files", files.slice(0, FIRST_FILES).map(file),
    rest.length > 0 && unfold(`Show more of ${counted(rest.length, "file")}`, () => listed(rest)));
}

export function diff(unified) {
  if (unified) return listed(parse(unified));
  return h("p.empty", unified === null ? "The diff is missing." : "No file was changed.");
}
