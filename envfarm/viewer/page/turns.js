// What the model was shown, and what it did.
import { call } from "./calls.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { current, link } from "./route.js";
import { block, folded, unfold } from "./widgets.js";

function aside(kind, label, text) {
  return text ? h(`div.aside.${kind}`, h("span.label", label), block(text, "prose")) : null;
}

function messages(opening) {
  return opening.map(({ role, content, tool_calls: calls }) => {
    const text = typeof content === "string" ? content : JSON.stringify(content);
    const made = Array.isArray(calls) ? calls.map((each) => JSON.stringify(each?.function)) : [];
    const label = role === "assistant" ? "assistant, in the agent's own copy" : String(role);
    return aside("shown", label, [text, ...made].filter(Boolean).join("\n"));
  });
}

export function prompt({ instruction, contexts: [first] }) {
  const tool = (schema) => folded(h("span.mono", String(schema.function?.name)), false, block(JSON.stringify(schema.function ?? schema, null, 2)));
  const isJustTheInstruction = first?.opening.length === 1 && first.opening[0].content === instruction;
  return h("div.prompt", block(instruction, "prose"),
    first?.system && folded("System prompt", false, block(first.system, "prose")),
    first?.tools.length > 0 && folded(counted(first.tools.length, "tool"), false, first.tools.map(tool)),
    first?.opening.length > 0 && !isJustTheInstruction && folded("Opening messages", false, messages(first.opening)));
}

export function shellCommand(command, shortcut) {
  const onclick = async ({ currentTarget: button }) => {
    getSelection().selectAllChildren(button.previousSibling);
    // There is no clipboard over plain HTTP from another host.
    const isCopied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    button.textContent = isCopied ? "Copied" : "Selected";
  };
  return h("div.shell", h("code", command), h("button.button", { onclick, "aria-keyshortcuts": shortcut }, "Copy"));
}

function boundary(context) {
  return h("div.boundary", h("p", "The context starts again from the summary"),
    context && folded("How the new context opened", false, messages(context.opening)));
}

function newThread({ system, tools, opening }) {
  return h("div.boundary", h("p", "The agent starts another context"),
    folded("How the new context opened", false, [aside("shown", "system", system), ...messages(opening),
      aside("shown", "tools", tools.map((schema) => String(schema.function?.name)).join(", "))]));
}

/** `isPage` makes each turn a stop for the keys, with its command. A long episode opens at `wanted`. */
export function turns(episode, { isPage, most, wanted }) {
  const hints = episode.grades.flatMap((grade) => (grade.score?.hints ?? []).map((hint) => ({ ...hint, grade })));
  const turn = (each, at) => {
    const request = each.is_summary && episode.contexts.findLast((context) => context.first_turn <= at)?.summary_request;
    const href = link("episode", { text: current().query.text, turn: at }, episode.row.id);
    const isAgents = typeof each.request === "number";
    const opened = isAgents && at > 0 && episode.contexts.find((context) => context.first_turn === at);
    return [
      opened && newThread(opened),
      h(each.is_summary ? "article.turn.summary" : "article.turn", isPage ? { id: `turn-${at}`, tabindex: -1, "data-stop": href } : {},
        h("a.turn-number", { href, "aria-label": `Turn ${at}`, title: `Turn ${at}: ${counted(each.sampled_tokens, "token")}` }, at),
        h("div.turn-body",
          isPage && shellCommand(`${episode.shell} --turn ${at}`),
          hints.filter((hint) => hint.turn === at).map((hint) => aside("hint", `Hint from ${hint.grade.grader}`, hint.text)),
          isAgents && each.request !== at && h("span.muted", `Answer ${each.request} in the order of time`),
          request && folded("The request for a summary", false, block(request, "prose")),
          aside("reasoning", "Reasoning", each.reasoning),
          each.is_summary ? aside("summary", "Summary", each.text || " ") : each.text && block(each.text, "prose"),
          each.tool_calls.map(call),
          aside("shown", "The model was told", each.feedback),
          !(each.text || each.reasoning || each.tool_calls.length || each.is_summary) && h("span.muted", "An empty reply"))),
      each.is_summary && boundary(episode.contexts.find((context) => context.first_turn === at + 1)),
    ];
  };
  const { length } = episode.turns;
  const from = (start, { hasEarlier, hasLater }) => {
    const left = length - start - most;
    return h("div.turns",
      hasEarlier && start > 0 && unfold(`Show more of ${counted(start, "earlier turn")}`, () => from(start - most, { hasEarlier })),
      episode.turns.slice(start, start + most).map((each, at) => turn(each, start + at)),
      hasLater && left > 0 && unfold(`Show more of ${counted(left, "later turn")}`, () => from(start + most, { hasLater })));
  };
  const first = wanted > 0 && wanted < length ? most * Math.floor(wanted / most) : 0;
  return length ? from(first, { hasEarlier: true, hasLater: true }) : h("p.empty", "It took no turn.");
}
