// The fabric by tier, with an incident's links, a congestion tree or a node's links drawn on it.

import { get } from "../api.js";
import { h } from "../dom.js";
import { MEASURES, legend } from "../fabric.js";
import { kindName, plural, symptom } from "../format.js";
import {
  address,
  badge,
  choices,
  empty,
  heading,
  here,
  icon,
  link,
  linkButton,
  muted,
  section,
} from "../parts.js";

const WORST_LISTED = 10;
const COLOURINGS = [
  ["", "Health"],
  ...Object.entries(MEASURES).map(([by, { name }]) => [by, name]),
];

export const title = () => "Map";

export const load = (_, { incident, node, cell }) => get("views/map", { incident, node, cell });

export function render(data, { by = "", node, cell }) {
  if (!data.tiers.length)
    return [
      heading("Map"),
      empty("No nodes yet", "The map fills in when a source lists some ports."),
    ];
  const measure = Object.hasOwn(MEASURES, by) ? by : "";
  const dim = Boolean(data.incident || node);
  const lines = dim || !measure ? data.lines : [];
  const href = (each) => {
    if (!each.node) return here({ cell: each.id, node: "", incident: "" });
    return cell || each.node === node
      ? address("node", each.node)
      : here({ node: each.node, incident: "" });
  };
  return [
    heading("Map", {
      actions: [muted("Colour by"), choices("Colour by", "by", measure, COLOURINGS)],
    }),
    h(
      "div.map-view",
      h(
        "div",
        focusLine(data.incident, node, cell),
        mapCard({ ...data, lines }, { by: measure, href, chosen: node, dim }),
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
  const about = tree
    ? "The thick line is the root. Each dashed arrow is a victim: a port whose traffic waits to go that way."
    : "Thick lines are the links of the costliest incidents in view.";
  const key = faults && h("p.muted.small", about);
  const model = { tiers, lines, href: toNode, ...options };
  return h("div.card.map", legend(options.by), key, h("fw-map", { model }));
}

function focusLine(incident, node, cell) {
  const clear = linkButton("Show all", here({ incident: "", node: "", cell: "" }));
  let content = muted("Choose a node to see its links, or an incident to see how far it reaches.");
  if (incident) {
    const reach = incident.victims
      ? `holds back ${plural(incident.victims, "port")}`
      : kindName(incident.kind);
    const title = link("incident", incident.id, incident.title);
    content = [badge(incident.severity), title, muted(reach), clear];
  } else if (node) content = [h("b", node), link("node", node, "Open its links"), clear];
  else if (cell) content = [muted("The nodes of one cell."), clear];
  return h("div.line.focus", content);
}

/** Returns a row of a list beside the map, with the link that `selector` and `content` make. */
const pick = (key, selector, ...content) => h("li", { key }, h(selector, ...content));
const picks = (name, items, none) => section(name, items.length ? h("ul.card.picks", items) : none);

function incidents({ incidents: listed, incident: chosen, tiers }) {
  const item = (each) => {
    const { id, severity, kind } = each;
    const properties = {
      href: here({ incident: id, node: "", cell: "" }),
      "aria-current": id === chosen?.id && "true",
      title: symptom(each),
    };
    const top = h("span.line", icon(severity), h("b", kindName(kind)), muted(severity));
    return pick(id, "a", properties, top, h("span", each.title), muted(each.cost));
  };
  const clear = tiers.every((tier) => tier.cells.every((cell) => cell.health === "ok"));
  const none = empty("None", "No link has an incident.", clear ? "ok" : "unread");
  return picks("Costliest incidents", listed.map(item), none);
}

function worst({ tiers }, by, href) {
  const cells = tiers.flatMap((tier) => tier.cells).filter((cell) => cell[by] !== null);
  const top = cells.sort((a, b) => b[by] - a[by]).slice(0, WORST_LISTED);
  const value = (cell) => h("b", MEASURES[by].format(cell[by]));
  const item = (cell) =>
    pick(cell.id, "a.spread", { href: href(cell) }, h("span", cell.label), value(cell));
  return picks("Highest", top.map(item), empty("Unknown", "No source reports this."));
}
