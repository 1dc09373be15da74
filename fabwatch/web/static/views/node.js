// A switch or a host, and its links.

import { get } from "../api.js";
import { linkState } from "../cable.js";
import { silenceNodes, whatIf } from "../dialogs.js";
import { h } from "../dom.js";
import { kindName, percent, plural, portName, ratio, speed, words } from "../format.js";
import {
  address,
  badge,
  button,
  heading,
  incidentList,
  joined,
  link,
  meter,
  muted,
  pager,
  portLink,
  section,
  table,
} from "../parts.js";

const ROWS = 200;

export const title = (node) => node.name;

export const load = (name, { offset }) => get("views/node", { name, offset, limit: ROWS });

export function render(node, { offset }) {
  const { name, jobs, incidents } = node;
  const guid = node.ports.find((port) => port.guid)?.guid;
  const traits = [
    words(node.role ?? "node"),
    node.rack && `rack ${node.rack}`,
    node.chassis && `in ${node.chassis}`,
    node.role !== "host" && guid,
  ];
  const health = ({ incident, state }) =>
    incident
      ? h(
          "a",
          { href: address("incident", incident.id) },
          badge(incident.severity, kindName(incident.kind)),
        )
      : linkState(state);
  const columns = [
    [
      "Port",
      (port) => [
        portLink({ ...port, node: name }, port.port),
        port.label && muted(` ${port.label}`),
      ],
      "tight",
    ],
    ["State", health, "tight"],
    ["Far end", ({ peer }) => peer && link("node", peer.node, portName(peer))],
    ["Cable", (port) => port.cable, "wide"],
    ["Speed", (port) => speed(port.speed_gbps), "wide.number"],
    [
      "Load",
      ({ load: share }) => (share === null ? null : meter(share, percent(share))),
      "wide.number",
    ],
    ["Stall", (port) => percent(port.stall), "wide.number"],
    ["Raw BER", (port) => ratio(port.raw_ber), "wide.number"],
  ];
  return [
    heading(name, {
      above: muted(traits.filter(Boolean).join(" · ")),
      below: jobs.length > 0 && ["Running ", joined(jobs.map((job) => link("job", job)))],
      actions: [
        h("a.button", { href: address("map", undefined, { node: name }) }, "Show on the map"),
        button("Plan maintenance", () => silenceNodes(true, name)),
        button("Safe to take down?", () => whatIf(name)),
      ],
    }),
    incidents.length > 0 && section("Incidents", incidentList(incidents)),
    section(
      "Links",
      [table(columns, node.ports, (port) => port.port), pager(node.total, offset, ROWS)],
      muted(plural(node.total, "port")),
    ),
  ];
}
