// Every incident, the stored ones too, with filters.

import { get } from "../api.js";
import { h } from "../dom.js";
import { asProblem, filterForm, filterInput, period } from "../filters.js";
import { age, duration, kindName, kinds, plural, seconds, symptom, words } from "../format.js";
import {
  address,
  choices,
  empty,
  field,
  heading,
  link,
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

export const title = () => "Incidents";

export function load(_, parameters) {
  const asked = { state: parameters.state || "all", limit: 50, ...period(parameters) };
  return get("views/incidents", { ...parameters, ...asked }).catch(asProblem);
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
  const input = filterInput(given);
  const select = (label, name, values, text) => {
    const option = (value) =>
      h("option", { value, selected: value === given[name] }, value ? text(value) : "Any");
    return field(label, h("select", { name }, ["", ...values].map(option)));
  };
  const byName = Object.keys(kinds).sort((a, b) => kindName(a).localeCompare(kindName(b)));
  return filterForm(
    FILTERS.some((name) => given[name]) && address("incidents", undefined, { state: given.state }),
    input("Text", "q", "text"),
    select("Kind", "kind", byName, kindName),
    select("Severity", "severity", ["critical", "warning", "info"], words),
    input("Node", "node", "text"),
    input("Rack", "rack", "text"),
    input("Link", "link", "text"),
    input("Since", "since", "date"),
    input("Until", "until", "date"),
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
