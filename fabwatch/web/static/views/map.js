// The fabric by tier, with an incident's links, a congestion tree or a node's links drawn on it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { MEASURES, chip, legend } from "../fabric.js";
import { age, kindName, number, plural, symptom } from "../format.js";
import {
  address,
  choices,
  empty,
  heading,
  here,
  icon,
  incidentsLink,
  link,
  linkButton,
  muted,
  section,
  stateBadge,
} from "../parts.js";

const WORST_LISTED = 10;
const ON_ONE_SCREEN = 200; // Nodes. Above a larger map, its faulty nodes are named.
const WHOLE = { incident: "", node: "", cell: "", rack: "", faulty: "" };
const COLOURINGS = [
  ["", "Health"],
  ...Object.entries(MEASURES).map(([by, { name }]) => [by, name]),
];

export const title = () => "Map";

export const load = (_, { incident, node, cell, rack, faulty }) =>
  get("views/map", { incident, node, cell, rack, faulty });

export function render(data, { by = "", cell, rack, faulty }) {
  if (!data.tiers.length && !faulty)
    return [
      heading("Map"),
      empty("No nodes yet", "The map fills in when a source lists some ports."),
    ];
  const measure = Object.hasOwn(MEASURES, by) ? by : "";
  const { node } = data;
  const dim = Boolean(data.incident || node);
  const narrowed = Boolean(cell || rack || faulty);
  const lines = dim || !measure ? data.lines : [];
  const href = (each) => {
    if (each.id === node?.cell) return address("node", node.name);
    if (!each.node) return here({ cell: each.id, node: "" });
    return narrowed ? address("node", each.node) : here({ node: each.node });
  };
  const count = data.tiers.reduce((sum, tier) => sum + tier.nodes, 0);
  const part = [plural(count, "node"), faulty && "with a fault or hit by one", rack && `in ${rack}`];
  return [
    heading("Map", {
      actions: [muted("Colour by"), choices("Colour by", "by", measure, COLOURINGS)],
    }),
    h(
      "div.map-view",
      h(
        "div",
        focusLine(data, narrowed && `${part.filter(Boolean).join(" ")}. Choose one to open it.`),
        !measure && !narrowed && faultyNodes(data, count),
        mapCard({ ...data, lines }, { by: measure, href, chosen: node, dim, narrowed }),
      ),
      h("aside", measure && worst(data, measure, href), incidents(data)),
    ),
  ];
}

const toNode = (cell) =>
  cell.node ? address("node", cell.node) : address("map", undefined, { cell: cell.id });

/** Only the nodes that have a line, each placed under the one above it so that few lines cross. */
export function excerpt({ tiers, lines }) {
  const places = new Map();
  const neighbours = (id) =>
    lines.flatMap(({ from, to }) => (from === id ? [to] : to === id ? [from] : []));
  const under = (cell) => {
    const above = neighbours(cell.id).filter((id) => places.has(id));
    return above.length ? above.reduce((sum, id) => sum + places.get(id), 0) / above.length : 0.5;
  };
  const cut = tiers.flatMap(({ name, cells }) => {
    const kept = cells
      .filter((cell) => neighbours(cell.id).length)
      .map((cell) => ({ ...cell, block: "", place: under(cell) }));
    kept
      .sort((a, b) => a.place - b.place)
      .forEach((cell, index) => places.set(cell.id, (index + 0.5) / kept.length));
    return kept.length ? [{ name, nodes: kept.length, cells: kept }] : [];
  });
  return h("div.excerpt", mapCard({ tiers: cut, lines }, {}));
}

function mapCard({ tiers, lines }, options) {
  const tree = lines.some((line) => line.kind === "stalled");
  const faults = lines.some((line) => line.kind !== "link");
  let about = tree
    ? "The thick line is the root. Each dashed arrow is a victim: a port whose traffic waits to go that way."
    : "Thick lines are the links of the costliest incidents in view.";
  if (lines.some((line) => line.kind === "past"))
    about = "Grey lines are where that incident was. The cells show the fabric as it is now.";
  const key = faults && h("p.muted.small", about);
  const model = { tiers, lines, href: toNode, ...options };
  return h("div.card.map", legend(options.by), key, h("fw-map", { model }));
}

/** Says what is chosen. `part` describes the nodes in view, if they are not the whole fabric. */
function focusLine({ incident, node }, part) {
  const hint = "Choose a node to see its links, or an incident to see how far it reaches.";
  if (!(incident || node || part)) return h("div.line.focus", muted(hint));
  const reach = ({ resolved_at: ended, victims, kind }) =>
    kindName(kind) +
    (ended ? `, ended ${age(ended)} ago` : victims ? `, holds back ${plural(victims, "port")}` : "");
  return h(
    "div.line.focus.chosen",
    node && [h("b", node.name), link("node", node.name, "Open its links")],
    incident && [stateBadge(incident), link("incident", incident.id, incident.title), muted(reach(incident))],
    part && muted(part),
    linkButton("Show all", here(WHOLE)),
  );
}

function faultyNodes({ faulty, faulty_total: total }, count) {
  const chips = faulty.map((each) => chip(each, here({ node: each.label, incident: "" })));
  const all = h("a", { href: here({ ...WHOLE, faulty: 1 }) }, `See all ${number(total)}`);
  const row = h("div.cells", chips, total > faulty.length && all);
  const style = `nav.faulty.named.${count > ON_ONE_SCREEN ? "" : "narrow"}`;
  return total > 0 && h(style, { "aria-label": "Faulty nodes" }, row);
}

/** Returns a row of a list beside the map, with the link that `selector` and `content` make. */
const pick = (key, selector, ...content) => h("li", { key }, h(selector, ...content));
const picks = (name, items, none, beside) =>
  section(name, items.length ? h("ul.card.picks", items) : none, beside);

function incidents({ incidents: listed, incident: chosen, incidents_total: total, tiers }) {
  const item = (each) => {
    const { id, severity, kind } = each;
    const properties = {
      href: here({ ...WHOLE, incident: id }),
      "aria-current": id === chosen?.id && "true",
      title: symptom(each),
    };
    const top = h("span.line", icon(severity), h("b", kindName(kind)), muted(severity));
    return pick(id, "a", properties, top, h("span", each.title), muted(each.cost));
  };
  const clear = tiers.every((tier) => tier.cells.every((cell) => cell.health === "ok"));
  const none = empty("None", "No link has an incident.", clear ? "ok" : "unread");
  const all = total > listed.length && incidentsLink("See all", { state: "unresolved" });
  return picks("Costliest incidents", listed.map(item), none, all);
}

function worst({ tiers }, by, href) {
  const cells = tiers.flatMap((tier) => tier.cells).filter((cell) => cell[by] !== null);
  const top = cells.sort((a, b) => b[by] - a[by]).slice(0, WORST_LISTED);
  const value = (cell) => h("b", MEASURES[by].format(cell[by]));
  const item = (cell) =>
    pick(cell.id, "a.spread", { href: href(cell) }, h("span", cell.label), value(cell));
  return picks("Highest", top.map(item), empty("Unknown", "No source reports this."));
}
