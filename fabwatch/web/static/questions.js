// The heading that the views of the Fleet tab share.

import { h } from "./dom.js";
import { address, heading } from "./parts.js";

export const QUESTIONS = {
  changes: "What changed",
  fleet: "What fails most",
  risk: "What fails next",
  export: "Export",
};

export function questionHeading(current, below, actions) {
  const choice = ([view, text]) =>
    h("a", { href: address(view), key: view, "aria-current": view === current && "true" }, text);
  return [
    h("nav.choices.questions", { "aria-label": "Questions" }, Object.entries(QUESTIONS).map(choice)),
    heading(QUESTIONS[current], { below, actions }),
  ];
}
