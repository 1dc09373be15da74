// What changed: cabling, hardware, masters, maintenance and actions, and when nothing was watched.

import { get } from "../api.js";
import { h } from "../dom.js";
import { asProblem, filterForm, filterInput, period } from "../filters.js";
import { duration, number, percent, plural, seconds, sentence, words } from "../format.js";
import {
  address,
  choices,
  here,
  incidentLink,
  joined,
  muted,
  notice,
  pager,
  section,
  table,
  time,
  timeSpan,
} from "../parts.js";
import { questionHeading } from "../questions.js";

const PERIODS = [
  ["24h", "Day"],
  ["", "Week"],
  ["30d", "30 days"],
  ["365d", "Year"],
];
const MAX_GAPS = 3;
const MAX_NODES = 4;

export const title = () => "What changed";
export const noRefresh = true;
export const load = (_, { type, name, offset, ...times }) =>
  get("changes", { ...period(times), type, name, offset, fold: !type, limit: 50 }).catch(asProblem);

export function render(data, given) {
  const { since = "", until, type = "", name, offset } = given;
  const input = filterInput(given);
  const top = [
    questionHeading("changes", data.summary, !until && choices("Period", "since", since, PERIODS)),
    filterForm(
      (name || until || since) && address("changes"),
      input("Node, rack, link or cable", "name", "text"),
      input("Since", "since", "date"),
      input("Until", "until", "date"),
    ),
  ];
  if (data.problem) return [top, notice("warning", data.problem)];
  const types = Object.entries(data.counts).map(([x, count]) => [x, `${words(x)} ${number(count)}`]);
  const list = [
    types.length > 0 && h("div.questions", choices("Type", "type", type, [["", "All"], ...types])),
    data.changes.length > 0 && changeTable(data.changes, (each) => time(each.time)),
    pager(data.total, offset),
  ];
  const span = muted(timeSpan(data.start, data.end));
  return [top, blindSpots(data), section(name ? `Changes of ${name}` : "Changes", list, span)];
}

function blindSpots({ start, records_begin: first, unwatched, warnings }) {
  const gap = ({ start, end, watched }) => [
    ["From ", timeSpan(start, end)],
    watched
      ? ` it watched only ${percent(watched)}: it was stopped, or links were not read. `
      : " it was not running, or could read no link. ",
  ];
  const isLate = first && seconds(first) > seconds(start);
  const isFew = unwatched.length <= MAX_GAPS;
  const texts = [isLate && ["Its records begin at ", time(first), ". "], isFew && unwatched.map(gap)];
  const many = h("summary", `${plural(unwatched.length, "time")} when it did not watch everything`);
  return [
    warnings.map((text) => notice("warning", sentence(text))),
    (isLate || (isFew && unwatched.length > 0)) && notice("unread", texts),
    !isFew && h("details", many, h("ul.card.list", unwatched.map((each) => h("li", gap(each))))),
  ];
}

function changeTable(changes, when) {
  const columns = [
    ["When", when, "tight"],
    ["Change", describe, "main"],
    ["Where", where, "wide"],
  ];
  return table(columns, changes);
}

function describe({ type, text, by, incident, burst, time: last }) {
  if (!burst) return [text, by && muted(` By ${by}.`), incident && [" ", incidentLink(incident)]];
  const until = new Date(Date.parse(last) + 1000).toISOString();
  const since = new Date(Date.parse(burst.since) - 1000).toISOString();
  const href = here({ type, since, until, offset: "" });
  const all = h("a", { href }, `${words(type)}, ${plural(burst.count, "time")}`);
  return [h("b", all), " since ", time(burst.since), h("div.muted", `The last: ${text}`)];
}

function where({ ports, burst }) {
  const nodes = burst ? [] : [...new Set(ports.map((port) => port.node))].slice(0, MAX_NODES);
  return joined(nodes.map((name) => h("a", { href: address("changes", undefined, { name }) }, name)));
}

/** An incident's section on what changed on its links in the day before it began. */
export function changesBefore({ changes, changes_total: total, began_at: began, opened_at: until }) {
  if (!changes?.length) return null;
  const ahead = (each) => seconds(began) - seconds(each.time);
  const when = (each) => (ahead(each) > 0 ? `${duration(ahead(each))} before` : "As it began");
  const since = new Date(Date.parse(began) - 86_400_000).toISOString();
  const all = h("a", { href: address("changes", undefined, { since, until }) }, "Everything in that day");
  const count = total > changes.length && `The latest ${changes.length} of ${number(total)}. `;
  return section("What changed just before", changeTable(changes, when), muted(count, all));
}
