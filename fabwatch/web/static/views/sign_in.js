// Asks for the token, where reads need it.

import { token } from "../api.js";
import { WHERE_IS_THE_TOKEN } from "../dialogs.js";
import { h } from "../dom.js";
import { field, notice } from "../parts.js";

function onsubmit(event) {
  event.preventDefault();
  token.set(new FormData(event.target).get("token").trim());
  dispatchEvent(new Event("changed"));
}

export function render() {
  const input = h("input", {
    name: "token",
    type: "password",
    required: true,
    autocomplete: "off",
  });
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "This daemon needs its token"),
    field("Token", input, WHERE_IS_THE_TOKEN),
    h(
      "div",
      { key: "problem", role: "alert" },
      token.get() && notice("critical", "The daemon did not accept the token."),
    ),
    h("button.primary", "Continue"),
  );
}
