// What is being lost now, where to start, and every incident by its cost.

import { get } from "../api.js";
import { place } from "../cable.js";
import { h } from "../dom.js";
import {
  UNKNOWN,
  age,
  clock,
  few,
  isBlindSpot,
  kindName,
  number,
  percent,
  plural,
  portName,
  rangeNote,
  symptom,
} from "../format.js";
import {
  address,
  choices,
  empty,
  facts,
  figure,
  incidentList,
  incidentState,
  incidentsLink,
  joined,
  link,
  linkButton,
  meter,
  muted,
  notice,
  pager,
  portLink,
  remarks,
  section,
  sourcesLink,
  stateBadge,
  table,
  tags,
} from "../parts.js";

export const title = () => "Overview";

export const load = (_, { which, offset }) => get("views/overview", { which, offset });

export function render(data, { which = "", offset }) {
  const { first, first_cable: cable, testing, resolved } = data;
  const same = first?.id === cable?.id;
  const leads = first && [
    lead(same ? "Fix this first" : "Start here: the costliest", first),
    cable && !same && lead("The first cable to fix", cable),
  ];
  const any = Object.keys(data.kinds).length > 0;
  return [
    h("h1.unseen", "Overview"),
    figures(data),
    caveats(data),
    waiting(data),
    first ? h("div.leads", { key: "leads" }, leads) : allClear(data, any),
    any &&
      section(
        "Incidents, costliest first",
        [incidents(data), pager(data.total, offset)],
        filters(data.kinds, which),
      ),
    latest("Repairs being tested", testing, data.testing_total, "testing"),
    latest("Recently resolved", resolved, data.resolved_total, "resolved"),
    h("p.centre", { key: "all" }, incidentsLink("All incidents, past ones too")),
  ];
}

function latest(name, listed, total, state) {
  const all = incidentsLink("See all", { state });
  const more = total > listed.length && muted(`${listed.length} of ${number(total)} · `, all);
  return total > 0 && section(name, incidentList(listed), more);
}

const gapsIn = ({ doubts }) => (clock.outdated ? ["the data is out of date", ...doubts] : doubts);

function figures(data) {
  const { impact, unpriced, gpus_in_jobs: busy, links, links_read: read, hosts, switches } = data;
  const { gpus_lost: lost, gpu_hours_lost: hours, money } = impact;
  const worth = (range, per = "") =>
    money && `${number(range.expected)} ${money.currency}${per}`;
  const share = busy && `${percent(lost.expected / busy)} of ${number(busy)} in jobs`;
  // A loss that was seen is a lower bound, but zero is true only if everything was seen.
  const blind = !read || unpriced > 0 || gapsIn(data).length > 0;
  const costFigure = (label, value, unit, note) =>
    data.pricing_failed || (blind && !value)
      ? figure(label, UNKNOWN, "", "Unknown")
      : figure(label, number(value), unit, note);
  const atRiskNote = impact.gpus_stranded
    ? `${number(impact.gpus_stranded)} more cannot be scheduled`
    : "In jobs that cross a faulty link";
  return h(
    "div.card.figures",
    { key: "figures" },
    costFigure(
      "Throughput lost now",
      lost.expected,
      "GPUs",
      lost.high
        ? rangeNote(lost, number, share, worth(money?.per_hour, " an hour"))
        : "No job is known to be slowed",
    ),
    costFigure("At risk", impact.gpus_at_risk, "GPUs", atRiskNote),
    costFigure(
      "Lost so far",
      hours.expected,
      "GPU-hours",
      hours.high ? rangeNote(hours, number, worth(money?.lost)) : "Since fabwatch began to watch",
    ),
    figure(
      "Watching",
      number(read),
      read === links ? "links" : `of ${number(links)} links`,
      `${plural(hosts, "host")} · ${plural(switches, "switch", "switches")}`,
    ),
  );
}

function caveats({ impact, has_scheduler: known, unpriced, first, doubts: gaps }) {
  return [
    first && gaps.length > 0 && `There may be more: ${gaps.join(", ")}.`,
    unpriced > 0 &&
      `The cost of ${plural(unpriced, "incident")} is unknown: that needs the cabling, and either jobs on known hosts or traffic counters.`,
    impact.gpus_at_risk > 0 &&
      !known &&
      "No scheduler is configured, so costs assume one job across the hosts that carry traffic.",
    impact.unmatched_hosts > 0 &&
      `No known port belongs to ${plural(impact.unmatched_hosts, "host")} of running jobs, so their losses are not counted.`,
  ].map((text) => text && notice("info", text));
}

function waiting({ breaker, proposal, proposals }) {
  const all = (text) => link("actions", undefined, text);
  return [
    breaker.tripped &&
      notice("warning", h("b", "The breaker has tripped. "), "Nothing is automatic. ", all("See why")),
    proposal &&
      notice(
        "info",
        h("b", `fabwatch proposes to ${proposal.verb} ${proposal.target}. `),
        proposal.incident ? link("incident", proposal.incident, "Review it") : all("Review it"),
        proposals > 1 && [" · ", all(plural(proposals - 1, "more proposal"))],
      ),
  ];
}

function allClear(data, any) {
  const [read, gaps] = [data.links_read, gapsIn(data)];
  const unsure = (title, text) => empty(title, [text, sourcesLink("Check the sources.")], "unread");
  if (!read) return unsure("No link is being read", "Faults would go unnoticed. ");
  if (gaps.length)
    return unsure("Cannot tell that all is well", `There is no warning, but: ${gaps.join(", ")}. `);
  if (data.testing_total) {
    const title = `${plural(data.testing_total, "repair is", "repairs are")} being tested`;
    return empty(title, `There is no warning on the ${plural(read, "link")} being read.`, "unread");
  }
  const infoNote = any ? " What is listed below is only for information." : "";
  const ignored = data.links_ignored ? ` The config ignores ${plural(data.links_ignored, "link")}.` : "";
  const text = `There is no warning on the ${plural(read, "link")} being read.${ignored}${infoNote}`;
  return empty("Nothing needs fixing", text, "ok");
}

function lead(label, incident) {
  const { ports, cable, kind, racks, start } = incident;
  const ends = (some, name) => some.map((x) => h("span", name(x), muted(` ${place(x)}`)));
  const labelled = (text, places) =>
    joined([text && h("b", `Cable ${text}`), ...(places || [])].filter(Boolean), " · ");
  const where = racks
    ? labelled(cable, racks.length > 0 && [`${racks.length > 1 ? "Racks" : "Rack"} ${few(racks)}`])
    : labelled(cable, ports.some(place) && ends(ports, (port) => port.node));
  const named = (port) => portLink(port, portName(port));
  return h(
    `article.card.lead.${incidentState(incident)[0]}`,
    { key: label, "aria-label": label },
    h("div.line", h("span.eyebrow", label), stateBadge(incident), muted(kindName(kind)), tags(incident)),
    h("h2", link("incident", incident.id, incident.title)),
    h("p", symptom(incident)),
    remarks(incident),
    facts([
      ["Cost", incident.cost && h("b", incident.cost)],
      ["Why", incident.cause],
      ["Do", incident.action],
      ["Where", where.length > 0 && where],
      ["First cable", start && labelled(start.cable, ends([start.a, start.b].filter(Boolean), named))],
    ]),
    h(
      "div.actions",
      linkButton("See the evidence", address("incident", incident.id), "primary"),
      kind === "congestion" &&
        linkButton("Show on the map", address("map", undefined, { incident: incident.id })),
    ),
  );
}

function filters(kinds, which) {
  const options = Object.entries(kinds)
    .sort()
    .map(([kind, count]) => [kind, [kindName(kind), muted(` ${number(count)}`)]]);
  return (
    (options.length > 1 || which) && choices("Kind", "which", which, [["", "All"], ...options])
  );
}

function incidents(data) {
  if (!data.incidents.length)
    return empty("None here", "The incidents may have resolved since this link was made.");
  const losses = [data.first, ...data.incidents].map((x) => x?.impact.gpus_lost.expected ?? 0);
  const maxLost = Math.max(...losses) || 1;
  const lostNow = ({ gpus_lost: lost }) => meter(lost.expected / maxLost, number(lost.expected));
  const priced =
    (cell) =>
    ({ impact, kind }) =>
      impact.priced && !isBlindSpot(kind) ? cell(impact) : UNKNOWN;
  const what = (each) => [
    h(
      "div.line",
      link("incident", each.id, each.title),
      muted(`${kindName(each.kind)} #${each.id}`), // The number that the commands take.
      tags(each),
    ),
    h("div.muted", symptom(each)),
    remarks(each),
    h("div.narrow", stateBadge(each), each.cost && ` ${each.cost}`),
  ];
  const columns = [
    ["Rank", (each) => muted(number(each.rank)), "wide.number.tight"],
    ["Severity", (each) => stateBadge(each), "wide.tight"],
    ["Incident", what, "main"],
    ["Cable", (each) => each.cable, "wide.tight"],
    ["GPUs lost now", priced(lostNow), "wide.number"],
    ["GPUs at risk", priced((x) => number(x.gpus_at_risk)), "wide.number"],
    ["GPU-hours", priced((x) => number(x.gpu_hours_lost.expected)), "wide.number"],
    ["Age", (each) => age(each.began_at), "wide.number"],
  ];
  return table(columns, data.incidents, (each) => each.id);
}
