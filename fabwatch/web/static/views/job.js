// One job: the verdict, and what happened on its links in each run.

import { get } from "../api.js";
import { h } from "../dom.js";
import { duration, kindName, number, percent, plural, span } from "../format.js";
import {
  address,
  badge,
  empty,
  figure,
  heading,
  joined,
  link,
  muted,
  notice,
  portLink,
  section,
  table,
  time,
  verdictBadge,
} from "../parts.js";
import { jobState, lost } from "./jobs.js";

const EVENTS_LISTED = 200;
const HOSTS_LISTED = 512;
const EARLIER_RUNS = 10;

export const title = ({ job }) => `Job ${job}`;

export const load = (name) => get(`jobs/${encodeURIComponent(name)}`);

export function render(data) {
  const [latest, ...earlier] = [...data.runs].reverse();
  const culprit =
    data.incident &&
    h("a.button.primary", { href: address("incident", data.incident) }, "Open the incident");
  return [
    heading(
      latest.title && latest.title !== data.job ? `${data.job} (${latest.title})` : data.job,
      {
        above: [verdictBadge(data), muted(`Job · ${jobState(latest)}`)],
        below: data.summary,
        actions: culprit,
      },
    ),
    latest.unmatched_hosts.length > 0 &&
      notice(
        "info",
        `No known port belongs to ${plural(latest.unmatched_hosts.length, "host")} of this job.`,
      ),
    figures(latest),
    section("On its links", events(latest)),
    earlier
      .slice(0, EARLIER_RUNS)
      .map((run, index) =>
        section(
          `Run ${earlier.length - index}`,
          events(run),
          h("span.line", verdictBadge(run), muted(jobState(run))),
        ),
      ),
    section("Hosts", hosts(latest.nodes), muted(plural(latest.nodes.length, "host"))),
  ];
}

function figures(run) {
  const { utilization_loss: loss, gpu_hours_lost: hours, observed } = run;
  const total = lost(run, "gpu_hours_lost");
  const unseen = run.unmatched_hosts.length === run.nodes.length;
  const measured = observed ? ` · measured ${percent(observed.utilization_loss)}` : "";
  return h(
    "div.card.figures",
    { key: "figures" },
    figure(
      "Throughput lost now",
      percent(run.running ? lost(run, "utilization_loss") : null),
      "",
      run.running && loss.high > 0 && `Range ${span(loss, percent)}${measured}`,
    ),
    figure(
      run.running ? "Lost so far" : "Lost",
      number(total),
      total === null ? "" : "GPU-hours",
      hours.high > 0 && `Range ${span(hours)}`,
    ),
    figure("Size", number(run.gpus), "GPUs", run.start && ["Started at ", time(run.start)]),
    figure(
      "Watched for",
      duration(unseen ? null : run.watched_seconds - run.blind_seconds),
      "",
      run.blind_seconds ? `Some of its links could not be read for ${duration(run.blind_seconds)}` : "",
    ),
  );
}

function events(run) {
  if (!run.events.length)
    return empty(
      "Nothing was seen",
      "No incident or bounce touched its links while it was watched.",
    );
  const kind = (each) =>
    each.incident ? badge(each.severity, kindName(each.kind)) : muted("Bounce");
  const what = (each) => [
    h("div.narrow", kind(each)),
    each.incident
      ? link("incident", each.incident, each.summary)
      : portLink(each.ports[0], each.summary),
  ];
  const columns = [
    ["Began", (each) => time(each.time), "tight"],
    ["Kind", kind, "wide.tight"],
    ["What", what],
    ["GPU-hours", (each) => number(each.gpu_hours_lost?.expected), "wide.number"],
  ];
  const rank = (each) => (each.incident ? 0 : each.explained ? 2 : 1);
  const ranked = [...run.events].reverse().sort((a, b) => rank(a) - rank(b));
  return table(columns, ranked.slice(0, EVENTS_LISTED));
}

function hosts(names) {
  const more =
    names.length > HOSTS_LISTED && muted(` and ${number(names.length - HOSTS_LISTED)} more`);
  return h(
    "div.card.padded.names",
    joined(
      names.slice(0, HOSTS_LISTED).map((name) => link("node", name)),
      " ",
    ),
    more,
  );
}
