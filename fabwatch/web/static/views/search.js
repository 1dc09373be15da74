// What the search box found.

import { get } from "../api.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import {
  empty,
  heading,
  here,
  incidentList,
  incidentsLink,
  link,
  muted,
  pager,
  section,
} from "../parts.js";

const TYPES = { node: "Hosts and switches", link: "Links", job: "Jobs", incident: "Incidents" };
const HINT =
  "Try part of a host's or switch's name, a rack, NODE:PORT, a GUID, a cable's label, a module's serial, a job, a kind of fault or #NUMBER.";

export const title = () => "Search";

export const load = (_, { q, type, offset }) =>
  q ? get("views/search", { q, type, offset }) : { found: [], totals: {} };

export function render({ found, totals, filters }, { q, type: chosen, offset }) {
  const item = ({ type, name, title, detail }) =>
    h("li.line", { key: name }, link(type, name, title), muted(detail));
  const groups = Object.entries(TYPES).map(([type, name]) => {
    const [own, total] = [found.filter((each) => each.type === type), totals[type]];
    if (!total) return null;
    const all = `See all ${number(total)}`;
    const list = type === "incident" ? incidentList(own) : h("ul.card.list", own.map(item));
    if (chosen) return section(name, [list, pager(total, offset)]);
    const rest = type === "incident" ? incidentsLink(all, filters) : h("a", { href: here({ type }) }, all);
    return section(name, list, total > own.length && rest);
  });
  return [
    heading(q ? `Results for “${q}”` : "Search"),
    groups.some(Boolean)
      ? h("div", { onkeydown: step }, groups)
      : empty(q ? "Nothing matches" : "Type to search", HINT),
    h("p.centre", { key: "all" }, incidentsLink("All incidents, past ones too")),
  ];
}

function step(event) {
  const links = [...event.currentTarget.querySelectorAll(".list a")];
  const next = links[links.indexOf(event.target) + { ArrowUp: -1, ArrowDown: 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus();
}
