// A form whose fields are the address's parameters.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { field, here, linkButton } from "./parts.js";

let filledFrom; // The address whose filters the form shows.

/** A day in the address is in this browser's time zone, and `until` includes it. */
export function period({ since, until }) {
  function moment(text, daysLater) {
    const [, year, month, day] = text?.match(/^(\d{4})-(\d\d)-(\d\d)$/) ?? [];
    return day ? new Date(year, month - 1, Number(day) + daysLater).toISOString() : text;
  }
  return { since: moment(since, 0), until: moment(until, 1) };
}

/** Catches a wrong filter, so that the form stays and it can be put right. */
export function asProblem(error) {
  if (![400, 404].includes(error.status)) throw error;
  return { problem: sentence(error.message) };
}

export const filterInput = (given) => (label, name, type) =>
  field(label, h("input", { name, type, value: given[name] }));

/** `cleared` is the address with no filters, if any is set. */
export function filterForm(cleared, ...fields) {
  function onsubmit(event) {
    event.preventDefault();
    // A date's field cannot show "30d" or a time of day, and must not drop one.
    const isKept = ({ type, value, defaultValue }) => type === "date" && !value && /[a-z]/i.test(defaultValue);
    const typed = [...new FormData(event.target)].filter(([name]) => !isKept(event.target.elements[name]));
    location.hash = here({ ...Object.fromEntries(typed), offset: "" });
  }
  // An update leaves what was typed alone, but a new address, as after Back, has to replace it.
  if (filledFrom !== location.hash) queueMicrotask(() => document.forms.filters?.reset());
  filledFrom = location.hash;
  return h(
    "form.filters",
    { name: "filters", key: "filters", "aria-label": "Filters", onsubmit },
    fields,
    h("div.actions", h("button.primary", "Filter"), cleared && linkButton("Clear", cleared)),
  );
}
