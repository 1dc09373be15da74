// What the search box found.

import { get } from "../api.js";
import { h } from "../dom.js";
import { empty, heading, link, muted, section } from "../parts.js";

const TYPES = { node: "Hosts and switches", link: "Links", job: "Jobs", incident: "Incidents" };
const HINT =
  "Try part of a host's or switch's name, a rack, NODE:PORT, a GUID, a cable's label, a module's serial or a job.";

export const noRefresh = true; // Results that move would be hard to choose from.

export const title = () => "Search";

export const load = (_, { q }) => (q ? get("views/search", { q }) : { found: [] });

export function render({ found, more }, { q }) {
  const item = (each) => h("li.line", link(each.type, each.name, each.title), muted(each.detail));
  const groups = Object.entries(TYPES).map(([type, name]) => {
    const own = found.filter((each) => each.type === type);
    return own.length > 0 && section(name, h("ul.card.list", own.map(item)));
  });
  return [
    heading(q ? `Results for “${q}”` : "Search", {
      below: more && "Only the first of each type are listed. Type more to narrow them.",
    }),
    found.length
      ? h("div", { onkeydown: step }, groups)
      : empty(q ? "Nothing matches" : "Type to search", HINT),
  ];
}

function step(event) {
  const links = [...event.currentTarget.querySelectorAll("a")];
  const next = links[links.indexOf(event.target) + { ArrowUp: -1, ArrowDown: 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.focus();
}
