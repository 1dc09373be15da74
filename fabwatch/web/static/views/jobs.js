// The list of jobs, and one job: whether the network held it back, and what happened on its links.

import { get } from "../api.js";
import { h } from "../dom.js";
import { age, duration, kindName, number, percent, plural, rangeNote, words } from "../format.js";
import {
  address,
  badge,
  empty,
  figure,
  folded,
  heading,
  joined,
  link,
  linkButton,
  meter,
  muted,
  notice,
  pager,
  portLink,
  section,
  table,
  time,
} from "../parts.js";

const EVENTS_LISTED = 200;
const HOSTS_LISTED = 512;
const EARLIER_RUNS = 10;

export const jobs = {
  title: () => "Jobs",
  load: (_, { offset }) => get("views/jobs", { offset }),
  render: renderJobs,
};

export const job = {
  title: (data) => `Job ${data.job}`,
  load: (name) => get(`jobs/${encodeURIComponent(name)}`),
  render: renderJob,
};

function verdictBadge({ verdict, effect }) {
  if (verdict === "blind") return badge("unread", "Cannot tell");
  if (verdict === "no_evidence") return badge("ok", "No fault seen");
  return effect === "killed"
    ? badge("critical", "Killed by the network")
    : badge("warning", "Slowed by the network");
}

function jobState(run) {
  if (run.running) return run.start ? `Running for ${age(run.start)}` : "Running";
  return `${words(run.outcome ?? "ended")} ${age(run.end)} ago`;
}

// For a job that was only partly seen, a loss of zero is shown as unknown.
function lost(run, field) {
  const { expected } = run[field];
  return expected || (run.priced ?? run.verdict !== "blind") ? expected : null;
}

function renderJobs({ jobs, total, has_scheduler: known }, { offset }) {
  const maxLoss = Math.max(...jobs.map((run) => run.utilization_loss.expected), 0.1);
  const loss = (run) => {
    const share = lost(run, "utilization_loss");
    if (!run.running) return null;
    return share === null ? percent(null) : meter(share / maxLoss, percent(share));
  };
  const name = (run) => [
    link("job", run.job),
    run.title && muted(` ${run.title}`),
    h("div.narrow", verdictBadge(run)),
  ];
  const columns = [
    ["Job", name, "main"],
    ["Verdict", verdictBadge, "wide"],
    ["State", jobState, "wide"],
    ["GPUs", (run) => number(run.gpus), "number"],
    ["Losing now", loss, "number"],
    ["GPU-hours lost", (run) => number(lost(run, "gpu_hours_lost")), "wide.number"],
  ];
  const none = known
    ? empty("No jobs", "The scheduler lists no running job.")
    : empty(
        "No scheduler is configured",
        "Add a [[scheduler]] to the config, and each fault is tied to the jobs that it slows.",
      );
  return [
    heading("Jobs", {
      below: "Is it the network? The jobs that lose the most come first, and ended jobs come last.",
    }),
    jobs.some((run) => run.stale) &&
      notice("warning", "The scheduler does not answer, so these are the jobs that it last listed."),
    total ? [table(columns, jobs, (run) => `${run.job} ${run.start}`), pager(total, offset)] : none,
  ];
}

function renderJob(data) {
  const [latest, ...earlier] = [...data.runs].reverse();
  const unmatched = latest.unmatched_hosts.length;
  const name = latest.title && latest.title !== data.job ? `${data.job} (${latest.title})` : data.job;
  const earlierRun = (run) => {
    const result = h("span.line", verdictBadge(run), muted(jobState(run)));
    return section(`Run ${data.runs.indexOf(run) + 1}`, events(run), result);
  };
  return [
    heading(name, {
      above: [verdictBadge(data), muted(`Job · ${jobState(latest)}`)],
      below: data.summary,
      actions:
        data.incident &&
        linkButton("Open the incident", address("incident", data.incident), "primary"),
    }),
    unmatched > 0 &&
      notice("info", `No known port belongs to ${plural(unmatched, "host")} of this job.`),
    figures(latest),
    section("On its links", events(latest)),
    folded(earlier, EARLIER_RUNS, (some) => some.map(earlierRun), "run"),
    section("Hosts", hosts(latest.nodes), muted(plural(latest.nodes.length, "host"))),
  ];
}

function figures(run) {
  const { utilization_loss: loss, gpu_hours_lost: hours, observed } = run;
  const total = lost(run, "gpu_hours_lost");
  const unseen = run.unmatched_hosts.length === run.nodes.length;
  const measured = observed && `measured ${percent(observed.utilization_loss)}`;
  return h(
    "div.card.figures",
    { key: "figures" },
    figure(
      "Throughput lost now",
      percent(run.running ? lost(run, "utilization_loss") : null),
      "",
      run.running && loss.high > 0 && rangeNote(loss, percent, measured),
    ),
    figure(
      run.running ? "Lost so far" : "Lost",
      number(total),
      total === null ? "" : "GPU-hours",
      rangeNote(hours),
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
    return empty("Nothing was seen", "No incident or bounce touched its links while it was watched.");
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
  return folded(ranked, EVENTS_LISTED, (some) => table(columns, some), "event");
}

function hosts(names) {
  const list = (some) => h("div.card.padded.names", joined(some.map((x) => link("node", x)), " "));
  return folded(names, HOSTS_LISTED, list, "host");
}
