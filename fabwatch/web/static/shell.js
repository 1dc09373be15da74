// What stands around every view: the tabs, and whether what is shown can be trusted.

import { h, update } from "./dom.js";
import { duration, moment, number, seconds, sentence } from "./format.js";
import { address, icon, link, notice } from "./parts.js";

const STALE_AFTER = 3; // Intervals, and a few seconds for a slow step.
const GRACE = 10;
const TAB_OF = { incident: "", link: "map", node: "map", job: "jobs" };

export function showStatus(status, failure, view) {
  const locked = failure?.status === 401;
  const stale = status?.ready && status.age_seconds > STALE_AFTER * status.interval + GRACE;
  const when = status && moment(seconds(status.time), true);
  let [state, text] = status?.ready ? ["ok", "Live"] : ["unread", "Starting"];
  if (stale) [state, text] = ["warning", "Stale"];
  if (failure)
    [state, text] = locked
      ? ["unread", "Locked"]
      : ["critical", failure.status === 0 ? "Offline" : "Error"];
  update(byId("pulse"), icon(state), text, status?.ready && !locked && h("span.muted", when));
  update(byId("fabric"), status?.fabric !== "default" && status?.fabric);
  update(byId("nav"), tabs(status, TAB_OF[view] ?? view));
  update(byId("banners"), !locked && banners(status, failure, stale, when));
  document.body.classList.toggle("outdated", Boolean(stale || (failure && !locked)));
}

const byId = (id) => document.getElementById(id);

function tabs(status, current) {
  const failing = status && status.sources_failing.length + status.receivers_failing.length;
  return [
    ["", "Overview", status && status.incidents.critical + status.incidents.warning],
    ["map", "Map"],
    ["jobs", "Jobs"],
    ["silences", "Silences", status?.silences],
    ["health", "Sources", failing],
  ].map(([view, text, count]) =>
    h(
      "a",
      { href: address(view), "aria-current": view === current && "page" },
      text,
      count > 0 && h("span.count", number(count)),
    ),
  );
}

function banners(status, failure, stale, when) {
  if (failure) {
    const old = status ? ` What is shown is from ${when}, and may be out of date.` : "";
    return notice("critical", h("b", sentence(failure.message)), old, " Trying again.");
  }
  const details = () => link("health", undefined, "Details");
  const named = (names) => names.slice(0, 5).join(", ") + (names.length > 5 ? " and more" : "");
  const { sources_failing: sources, receivers_failing: receivers } = status;
  return [
    stale &&
      notice(
        "warning",
        h("b", "The data is stale."),
        ` The daemon answers, but its last step was at ${when}. It should take one every ${duration(status.interval)}.`,
      ),
    sources.length > 0 &&
      notice(
        "warning",
        h("b", `Cannot read ${named(sources)}.`),
        " Faults may be going unseen. ",
        details(),
      ),
    receivers.length > 0 &&
      notice("warning", h("b", `Alerts are not reaching ${named(receivers)}.`), " ", details()),
    status.trouble &&
      notice("warning", h("b", "State is not being saved."), ` ${sentence(status.trouble)}`),
  ];
}
