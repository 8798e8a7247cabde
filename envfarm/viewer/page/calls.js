// A tool call, as a person would read it. Every argument is shown, whatever its type.
import { edit } from "./diff.js";
import { h } from "./dom.js";
import { block, marked } from "./widgets.js";

const INLINE_CHARS = 100;

export function call({ tool, args, output, failed, malformed, answered_by: answeredBy }) {
  const rest = new Map(Object.entries(args));
  const take = (...names) =>
    names.every((name) => typeof rest.get(name) === "string") &&
    names.map((name) => [rest.get(name), rest.delete(name)][0]);
  const path = take("path");
  const change = tool === "edit_file" && take("old", "new");
  const content = tool === "write_file" && args.content !== "" && take("content");
  const command = tool === "shell" && take("command");
  const others = [...rest].map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value, null, 2)]);
  const isShort = ([, text]) => text.length <= INLINE_CHARS && !text.includes("\n");
  return h(failed ? "div.call.failed" : "div.call",
    h("div.call-head", h("b", tool), path && h("span", marked(path[0])),
      others.filter(isShort).map(([name, text]) => h("span", h("span.muted", name, "="), marked(text))),
      answeredBy === null && !malformed && h("span.muted", "no output came back"),
      (failed || malformed) && h("span.tag.bad", malformed ? "✕ malformed" : "✕ failed")),
    change && edit(...change),
    content && edit("", content[0].replace(/(?<=.)\n$/, "")),
    command && block(command[0], "mono.command"),
    others.filter((each) => !isShort(each)).map(([name, text]) => h("div.argument", h("span.muted", name), block(text))),
    output !== "" && block(output, "mono.output"));
}
