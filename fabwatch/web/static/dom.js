// Builds elements and updates them in place. Text only ever becomes a text node.

import { localTimes } from "./format.js";

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "onsubmit", "onkeydown"];

/** h("a.button", {href}, "text"). `model` is handed to a custom element, which draws itself. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.some(Boolean)) element.setAttribute("class", classes.join(" ").trim());
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null || value === false) continue;
    if (HANDLERS.includes(name) || name === "model" || name === "key") element[name] = value;
    else if (name === "style")
      element.style.cssText = value; // The policy forbids the attribute.
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...visible(children));
  return element;
}

/** Make `parent` show `children`, keeping the elements that it has: and so focus and scroll. */
export function update(parent, ...children) {
  const focused = document.activeElement;
  const nodes = visible(children).map((each) => (each instanceof Node ? each : new Text(each)));
  patchChildren(parent, nodes);
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true }); // Its row has moved.
  }
}

/** The daemon's sentences hold UTC times. To show a string as it is, give a Text node. */
function visible(children) {
  const given = children.flat(Infinity).filter((x) => ![undefined, null, false, ""].includes(x));
  return given.map((each) => (typeof each === "string" ? localTimes(each) : each));
}

function patchChildren(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const kept = wanted.map((node) => spare.get(identity(node))?.pop());
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  wanted.forEach((node, index) => {
    const old = kept[index];
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) patch(old, node);
  });
}

function patch(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (name === "open" || old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  if (node.model) old.model = node.model;
  else patchChildren(old, [...node.childNodes]);
}

/** A custom element that calls its `draw` method whenever it is given a new model. */
export class ModelElement extends HTMLElement {
  #model;

  get model() {
    return this.#model;
  }

  set model(model) {
    this.#model = model;
    if (this.isConnected) this.draw();
  }
}
