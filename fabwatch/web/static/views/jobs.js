// Every job, and whether the network is holding it back.

import { get } from "../api.js";
import { h } from "../dom.js";
import { age, number, percent, words } from "../format.js";
import {
  empty,
  heading,
  link,
  meter,
  muted,
  notice,
  pager,
  table,
  verdictBadge,
} from "../parts.js";

export const title = () => "Jobs";

export const load = (_, { offset }) => get("views/jobs", { offset });

export function jobState(run) {
  if (run.running) return run.start ? `Running for ${age(run.start)}` : "Running";
  return `${words(run.outcome ?? "ended")} ${age(run.end)} ago`;
}

// For a job that was only partly seen, a loss of zero is shown as unknown.
export function lost(run, field) {
  const { expected } = run[field];
  return expected || (run.priced ?? run.verdict !== "blind") ? expected : null;
}

export function render({ jobs, total, has_scheduler: known }, { offset }) {
  const maxLoss = Math.max(...jobs.map((run) => run.utilization_loss.expected), 0.1);
  const loss = (run) => {
    const share = lost(run, "utilization_loss");
    if (!run.running) return null;
    return share === null ? percent(null) : meter(share / maxLoss, percent(share));
  };
  const columns = [
    [
      "Job",
      (run) => [
        link("job", run.job),
        run.title && muted(` ${run.title}`),
        h("div.narrow", verdictBadge(run)),
      ],
      "main",
    ],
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
      notice(
        "warning",
        "The scheduler does not answer, so these are the jobs that it last listed.",
      ),
    total ? [table(columns, jobs, (run) => `${run.job} ${run.start}`), pager(total, offset)] : none,
  ];
}
