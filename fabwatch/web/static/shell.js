// The frame around every view: the tabs, and the banners about stale data and failures.

import { token, user } from "./api.js";
import { h, update } from "./dom.js";
import { duration, few, moment, number, plural, seconds, sentence } from "./format.js";
import { address, button, icon, notice, sourcesLink } from "./parts.js";
import { QUESTIONS } from "./questions.js";

const TAB_OF = { incident: "", incidents: "", link: "map", node: "map", job: "jobs" };

/** `stale` is "silent" if the daemon does not answer, and "late" if it has not stepped. */
export function showStatus(status, failure, stale, view) {
  const locked = failure?.status === 401;
  const when = status && moment(seconds(status.time), true);
  let [state, text] = status?.ready ? ["ok", "Live"] : ["unread", "Starting"];
  if (stale) [state, text] = ["warning", "Stale"];
  if (failure)
    [state, text] = locked
      ? ["unread", "Locked"]
      : ["critical", failure.status === 0 ? "Offline" : "Error"];
  update(byId("pulse"), icon(state), text, status?.ready && !locked && h("span.muted", when));
  update(byId("user"), !locked && user.name);
  update(byId("account"), !locked && user.name && account());
  update(byId("fabric"), status?.fabric !== "default" && status?.fabric);
  update(byId("nav"), tabs(status, Object.hasOwn(QUESTIONS, view) ? "changes" : (TAB_OF[view] ?? view)));
  update(byId("banners"), !locked && banners(status, failure, stale, when));
  document.body.classList.toggle("outdated", Boolean(stale || (failure && !locked)));
}

const byId = (id) => document.getElementById(id);

function account() {
  function signOut() {
    token.set("");
    dispatchEvent(new Event("changed"));
  }
  return [`Signed in as ${user.name} (${user.role}). `, token.get() && button("Sign out", signOut)];
}

function tabs(status, current) {
  const failing =
    status &&
    [...status.sources_failing, ...status.sources_partly_failing, ...status.receivers_failing].length;
  return [
    ["", "Overview", status && status.incidents.critical + status.incidents.warning],
    ["map", "Map"],
    ["jobs", "Jobs"],
    ["changes", "Fleet"],
    ["actions", "Actions", status?.proposals],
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
  if (!status) return null;
  const part = ({ name, failing, targets }) =>
    failing ? `${name} (${number(failing)} of ${plural(targets, "target")})` : name;
  const warning = (title, ...text) => notice("warning", h("b", title), " ", text);
  const unseen = () => ["Faults may be going unseen. ", sourcesLink("Details")];
  const { sources_failing: sources, receivers_failing: receivers, failed_parts: parts } = status;
  const partly = status.sources_partly_failing.map(part);
  const whyStale =
    stale === "silent"
      ? `The daemon is not answering. What is shown is from ${when}.`
      : `The daemon's last step was at ${when}. It should take one every ${duration(status.interval)}.`;
  const kept = "Its last findings are kept, and may be out of date.";
  return [
    stale && warning("The data is stale.", whyStale),
    status.subnets_failing.map((text) => notice("critical", h("b", "Subnet manager:"), ` ${text}.`)),
    sources.length > 0 && warning(`Cannot read ${few(sources)}.`, unseen()),
    partly.length > 0 && warning(`Partly failing: ${few(partly)}.`, unseen()),
    parts.length > 0 && warning(`Part of fabwatch is failing: ${parts.join(", ")}.`, kept),
    receivers.length > 0 &&
      warning(`Alerts are not reaching ${few(receivers)}.`, sourcesLink("Details")),
    status.trouble && warning("State is not being saved.", sentence(status.trouble)),
  ];
}
