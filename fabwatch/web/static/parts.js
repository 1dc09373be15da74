// The pieces that views share.

import { query } from "./api.js";
import { h } from "./dom.js";
import {
  UNKNOWN,
  age,
  clock,
  kindName,
  moment,
  number,
  plural,
  portName,
  seconds,
  symptom,
  words,
} from "./format.js";

const PAGE = 50;

// Each state has a shape of its own, so that colour is never the only cue.
const ICONS = {
  critical: ["M5 1h6l4 4v6l-4 4H5l-4-4V5z", "M5.6 5.6l4.8 4.8m0-4.8l-4.8 4.8"],
  warning: ["M8 1l7.5 13.5H.5z", "M8 6v3.5M8 12v.1"],
  info: ["M2 2h12v12H2z", "M8 7.5V11M8 5v.1"],
  ok: ["M8 1a7 7 0 100 14A7 7 0 008 1z", "M5 8.2l2 2 4-4.2"],
  affected: ["M8 1a7 7 0 100 14A7 7 0 008 1z", "M4.5 8.5c2.3-4 4.7 3 7-1"],
  unread: ["M8 .5L15.5 8 8 15.5.5 8z", "M5.5 8h5"],
};

export function address(view, name, parameters = {}) {
  const suffix = name === undefined ? "" : `/${encodeURIComponent(name)}`;
  return `#/${view}${suffix}${query(parameters)}`;
}

/** This view's address, with some parameters changed. */
export function here(changes) {
  const [path, search] = (location.hash || "#/").split("?");
  return path + query({ ...Object.fromEntries(new URLSearchParams(search)), ...changes });
}

export const link = (view, name, text = name) => h("a", { href: address(view, name) }, text);
export const portLink = (port, text) => link("link", portName(port), text);
export const incidentLink = (id) => link("incident", id, `incident ${id}`);
export const sourcesLink = (text) => link("health", undefined, text);
export const muted = (...text) => h("span.muted", ...text);
export const joined = (items, between = ", ") =>
  items.flatMap((x, index) => (index ? [between, x] : [x]));
export const time = (iso) =>
  iso ? h("time", { datetime: iso, title: iso }, moment(seconds(iso))) : UNKNOWN;

/** Today's times have no date, so after another day's, one would seem to be of that day. */
export function timeSpan(start, end) {
  const [from, to] = [start, end].map((iso) => new Date(iso).toDateString());
  const isToday = from !== to && to === new Date(clock.now * 1000).toDateString();
  return [time(start), isToday ? " to today, " : " to ", time(end)];
}

const unlessOutdated = (state) => (state === "ok" && clock.outdated ? "unread" : state);

export function icon(given) {
  const state = unlessOutdated(given);
  const [shape, mark] = ICONS[state];
  const paths = [h("path.shape", { d: shape }), h("path.mark", { d: mark })];
  return h(`svg.icon.${state}`, { viewBox: "0 0 16 16", "aria-hidden": "true" }, paths);
}

export const badge = (state, text = words(state)) =>
  h(`span.badge.${unlessOutdated(state)}`, icon(state), text);

export const button = (text, onclick, style = "") =>
  h(`button.${style}`, { type: "button", onclick, key: text }, text);
export const linkButton = (text, href, style = "") => h(`a.button.${style}`, { href }, text);
export const field = (label, control, hint) =>
  h("div.field", h("label", h("span", label), control), hint && h("small", hint));

export function heading(title, { above, below, actions } = {}) {
  return h(
    "div.heading",
    h("div", above && h("div.above", above), h("h1", title), below && h("p.below", below)),
    actions && h("div.actions", actions),
  );
}

export function section(title, content, beside) {
  const top = h("div.section-top", h("h2", title), beside);
  return h("section", { key: title, "aria-label": title }, top, content);
}

export function twoColumns(left, right) {
  return h("div.columns", { key: "columns" }, h("div", left), h("div", right));
}

export function bullets(texts, style = "") {
  const items = texts.map((text) => h("li", text));
  return h(`ul.${style}`, items);
}

export const card = (...content) => h("div.card", h("div.padded", ...content));
export const empty = (title, text, state) =>
  h("div.card.empty", state && icon(state), h("h3", title), h("p", text));
export const notice = (state, ...text) => h(`p.notice.${state}`, icon(state), h("span", ...text));

export function figure(label, value, unit, note) {
  return h(
    "div.figure",
    h("div.label", label),
    h("div.value", value, unit && h("small", unit)),
    h("div.note", note),
  );
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter((pair) => pair && (pair[1] || pair[1] === 0) && pair[1] !== UNKNOWN);
  const fact = ([name, value]) =>
    h(`div.${value.length > 12 ? "long" : ""}`, h("dt", name), h("dd", value));
  return h("dl.facts", given.map(fact));
}

/** A column is [title, cell, classes]: "number" aligns right, and a phone drops "wide". */
export function table(columns, rows, keyOf = () => undefined) {
  const head = columns.map(([title, , classes = ""]) => h(`th.${classes}`, title));
  const cells = (row) =>
    columns.map(([, cell, classes = ""]) => h(`td.${classes}`, cell(row) ?? UNKNOWN));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("div.card.table", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** Links that set one parameter. Each choice is [value, text]. */
export function choices(label, parameter, current, options) {
  const option = ([value, text]) => {
    const href = here({ [parameter]: value, offset: "" });
    return h("a", { href, key: value, "aria-current": value === current && "true" }, text);
  };
  return h("nav.choices", { "aria-label": label }, options.map(option));
}

export function pager(total, offset, size = PAGE) {
  const from = Number(offset ?? 0);
  if (total <= size && !from) return null;
  const step = (text, to, possible) =>
    possible
      ? linkButton(text, here({ offset: to || "" }))
      : h("a.button", { "aria-disabled": "true" }, text);
  const [first, last] = [from + 1, from + size].map((x) => number(Math.min(x, total)));
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    muted(`${first} to ${last} of ${number(total)}`),
    step("Previous", Math.max(Math.min(from, total) - size, 0), from > 0),
    step("Next", from + size, from + size < total),
  );
}

/** Shows the first `limit` items with `show`, and the others behind their count. */
export function folded(items, limit, show, noun, nouns = `${noun}s`) {
  const rest = items.slice(limit);
  const summary = h("summary", plural(rest.length, `more ${noun}`, `more ${nouns}`));
  return [show(items.slice(0, limit)), rest.length > 0 && h("details", summary, show(rest))];
}

export const incidentsLink = (text, filters) =>
  h("a", { href: address("incidents", undefined, filters) }, text);

export function meter(share, text) {
  const width = `width: ${Math.min(share * 100, 100).toFixed(1)}%`;
  const track = h("span.track", share > 0 && h("span", { style: width }));
  return h("span.meter", h("span", text), track);
}

export const awaitsRepair = ({ mitigated, resolved_at: ended, repair }) =>
  mitigated && !ended && repair?.state !== "testing";

export const isOnTrial = ({ repair }) => repair?.state === "testing";

export function tags(incident) {
  const { state, acknowledged } = incident;
  const repair = {
    testing: !incident.resolved_at && "Testing the repair", // Or else its badge says so.
    held: "Repair held",
    failed: "Repair failed",
    untested: "Repair not tested",
  };
  return [
    state === "acknowledged" && `Acknowledged${acknowledged.by ? ` by ${acknowledged.by}` : ""}`,
    !incident.resolved_at && incident.silenced_until && "Silenced",
    awaitsRepair(incident) && "Waits for a repair",
    repair[incident.repair?.state],
  ].map((text) => text && h("span.tag", text));
}

/** Returns a list's lines for the note of whoever is on an incident, and for its repair's test. */
export const remarks = (incident) => [
  incident.state === "acknowledged" &&
    incident.acknowledged.comment &&
    h("div.remark", `“${incident.acknowledged.comment}”`),
  isOnTrial(incident) && h("div.muted", incident.repair.summary),
];

/** Says that a repair failed, or how its test stands. */
export function repairNotice({ repair }) {
  const state = { failed: "warning", testing: "unread", untested: "unread" }[repair?.state];
  return state && repair.summary && notice(state, repair.summary);
}

/** Returns a badge's style and text. Only a fault that was seen to end is green. */
export function incidentState(incident) {
  const { resolved_at: ended, merged_into: whole, unverified, severity, mitigated } = incident;
  if (!ended) return mitigated ? ["info", "Mitigated"] : [severity];
  if (whole) return ["unread", "Merged"];
  if (isOnTrial(incident))
    return ["unread", incident.repair.isolated?.length ? "Still isolated" : "Testing the repair"];
  return unverified || incident.repair?.state === "untested" ? ["unread", "Closed"] : ["ok", "Resolved"];
}

export const stateBadge = (incident) => badge(...incidentState(incident));

/** Lists incidents briefly. One with no `title` is about the link that the view shows. */
export function incidentList(incidents) {
  const item = (each) => {
    const name = kindName(each.kind) + (each.title ? `: ${each.title}` : "");
    const ended = isOnTrial(each) ? "Repaired" : "Ended";
    const [verb, when] = each.resolved_at ? [ended, each.resolved_at] : ["Began", each.began_at];
    return h(
      "li",
      { key: each.id },
      h("div.line", stateBadge(each), link("incident", each.id, name), tags(each)),
      h("div.muted", symptom(each)),
      remarks(each),
      h("div.muted.small", `#${each.id} · ${verb} ${age(when)} ago`, each.cost && ` · ${each.cost}`),
    );
  };
  return h("ul.card.list", incidents.map(item));
}
