// Every incident, the stored ones too, with filters.

import { get } from "../api.js";
import { h } from "../dom.js";
import { age, duration, kindName, kinds, plural, seconds, sentence, symptom, words } from "../format.js";
import {
  address,
  choices,
  empty,
  field,
  heading,
  here,
  link,
  linkButton,
  muted,
  notice,
  pager,
  remarks,
  section,
  stateBadge,
  table,
  tags,
  time,
} from "../parts.js";

const STATES = [
  ["", "All"],
  ["unresolved", "Unresolved"],
  ["acknowledged", "Acknowledged"],
  ["testing", "Testing"],
  ["resolved", "Resolved"],
];
const FILTERS = ["q", "severity", "kind", "node", "rack", "link", "since", "until"];

let filledFrom; // The address whose filters the form shows.

export const title = () => "Incidents";

/** A day in the address is in this browser's time zone, and `until` includes it. */
function moment(text, daysLater) {
  const [, year, month, day] = text?.match(/^(\d{4})-(\d\d)-(\d\d)$/) ?? [];
  return day ? new Date(year, month - 1, Number(day) + daysLater).toISOString() : text;
}

export async function load(_, parameters) {
  const { state, since, until } = parameters;
  const asked = { state: state || "all", limit: 50, since: moment(since, 0), until: moment(until, 1) };
  try {
    return await get("views/incidents", { ...parameters, ...asked });
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    return { problem: sentence(error.message) }; // The form stays, so that it can be put right.
  }
}

export function render({ incidents, total, has_stored: hasStored, problem }, parameters) {
  const { state = "", offset } = parameters;
  const found = incidents?.length ? list(incidents) : empty("None here", "No incident matches.");
  return [
    heading("Incidents", { below: "The unresolved ones by cost, and then the latest to end." }),
    form(parameters),
    hasStored === false &&
      notice("warning", "State is not being saved, so only the recent incidents are listed."),
    problem
      ? notice("warning", problem)
      : section(
          plural(total, "incident"),
          [found, pager(total, offset)],
          choices("State", "state", state, STATES),
        ),
  ];
}

function form(given) {
  const input = (label, name, type) => field(label, h("input", { name, type, value: given[name] }));
  const select = (label, name, values, text) => {
    const option = (value) =>
      h("option", { value, selected: value === given[name] }, value ? text(value) : "Any");
    return field(label, h("select", { name }, ["", ...values].map(option)));
  };
  function onsubmit(event) {
    event.preventDefault();
    location.hash = here({ ...Object.fromEntries(new FormData(event.target)), offset: "" });
  }
  // An update leaves what was typed alone, but a new address, as after Back, has to replace it.
  if (filledFrom !== location.hash) queueMicrotask(() => document.forms.filters?.reset());
  filledFrom = location.hash;
  const byName = Object.keys(kinds).sort((a, b) => kindName(a).localeCompare(kindName(b)));
  const clear = linkButton("Clear", address("incidents", undefined, { state: given.state }));
  return h(
    "form.filters",
    { name: "filters", key: "filters", "aria-label": "Filters", onsubmit },
    input("Text", "q", "text"),
    select("Kind", "kind", byName, kindName),
    select("Severity", "severity", ["critical", "warning", "info"], words),
    input("Node", "node", "text"),
    input("Rack", "rack", "text"),
    input("Link", "link", "text"),
    input("Since", "since", "date"),
    input("Until", "until", "date"),
    h("div.actions", h("button.primary", "Filter"), FILTERS.some((name) => given[name]) && clear),
  );
}

function list(incidents) {
  const lasted = ({ began_at: began, resolved_at: ended }) =>
    ended ? duration(seconds(ended) - seconds(began)) : `${age(began)} so far`;
  const what = (each) => [
    h(
      "div.line",
      link("incident", each.id, each.title),
      muted(`${kindName(each.kind)} #${each.id}`),
      tags(each),
    ),
    h("div.muted", symptom(each)),
    remarks(each),
    h("div.narrow", stateBadge(each), " ", muted(time(each.began_at), ` · ${lasted(each)}`)),
  ];
  const columns = [
    ["State", stateBadge, "wide.tight"],
    ["Incident", what, "main"],
    ["Cable", (each) => each.cable, "wide.tight"],
    ["Cost", (each) => each.cost || null, "wide"],
    ["Began", (each) => time(each.began_at), "wide.number"],
    ["Lasted", lasted, "wide.number"],
  ];
  return table(columns, incidents, (each) => each.id);
}
