// Builds elements, and updates them in place. A string only ever becomes text.
import { spelled, visible } from "./text.js";

const SVG_TAGS = new Set(["svg", "path"]);
const BLOCK_TAGS = new Set(["pre", "code", "mark"]);
const EVENTS = ["onclick", "oninput", "onkeydown", "onpointermove", "onpointerleave", "onblur"];

/** `h("a.big", {href}, "text")`. The properties are optional, and empty children are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value == null || value === false) continue;
    if (EVENTS.includes(name) || name === "value") continue;
    if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : spelled(String(value)));
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child != null && child !== false) {
      for (const part of visible(String(child), BLOCK_TAGS.has(tag))) element.append(part);
    }
  }
  for (const name of [...EVENTS, "value"]) if (name in properties) element[name] = properties[name];
  return element;
}

/** Makes `old` look like `fresh` and keeps its nodes, so focus, selection and scroll stay. */
export function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // A select's value is lost once its options have been moved.
  const value = fresh.value;
  copyAttributes(old, fresh);
  for (const name of EVENTS) old[name] = fresh[name];
  morphChildren(old, [...fresh.childNodes]);
  if (old.matches("input, select") && old.value !== value) old.value = value;
}

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
}

export function morphChildren(parent, children) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const kept = children.map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    if (old) morph(old, fresh);
    return old ?? fresh;
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
