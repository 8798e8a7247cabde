// Spells out each character that would act on the page, or vanish from it.

const HIDDEN = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
const ENDS_IN_EMOJI = /\p{Extended_Pictographic}$/u;
const NAMES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

function spell(char) {
  const hex = char.codePointAt(0).toString(16);
  if (hex.length <= 2) return NAMES[char] ?? `\\x${hex.padStart(2, "0")}`;
  return hex.length <= 4 ? `\\u${hex.padStart(4, "0")}` : `\\u{${hex}}`;
}

/** For an attribute or a title, which cannot hold marks. */
export function spelled(text) {
  return text.replace(HIDDEN, spell);
}

/** Strings and marks to append. With `isBlock`, line ends and tabs are left to do their job. */
export function visible(text, isBlock) {
  const parts = [];
  let end = 0;
  for (const { 0: char, index } of text.matchAll(HIDDEN)) {
    if (isBlock && (char === "\n" || char === "\t")) continue;
    if (char === "\ufe0f" && ENDS_IN_EMOJI.test(text.slice(Math.max(0, index - 2), index))) continue;
    if (index > end || !parts.length) {
      const mark = document.createElement("span");
      mark.className = "control";
      parts.push(text.slice(end, index), mark);
    }
    parts.at(-1).append(spell(char));
    end = index + char.length;
  }
  parts.push(text.slice(end));
  return parts.filter((part) => part !== "");
}
