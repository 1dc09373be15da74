// Follows the address, and keeps the view that it names up to date.

import { get, token, user } from "./api.js";
import { signInForm } from "./dialogs.js";
import { h, update } from "./dom.js";
import { clock, counters, kinds, seconds, sentence } from "./format.js";
import { address, empty, link, sourcesLink } from "./parts.js";
import { arrive, leave } from "./places.js";
import { showStatus } from "./shell.js";
import * as actions from "./views/actions.js";
import * as changes from "./views/changes.js";
import * as tables from "./views/export.js";
import * as fleet from "./views/fleet.js";
import { node, oneLink } from "./views/hardware.js";
import * as health from "./views/health.js";
import * as incident from "./views/incident.js";
import * as incidents from "./views/incidents.js";
import { job, jobs } from "./views/jobs.js";
import * as map from "./views/map.js";
import * as overview from "./views/overview.js";
import * as risk from "./views/risk.js";
import * as search from "./views/search.js";
import * as silences from "./views/silences.js";

// A view has `load(name, parameters)`, `render(data, parameters)` and `title(data)`.
const VIEWS = {
  "": overview,
  map,
  node,
  link: oneLink,
  incident,
  incidents,
  jobs,
  job,
  changes,
  fleet,
  risk,
  export: tables,
  actions,
  silences,
  health,
  search,
};
const POLL_INTERVAL = 2000;
const SILENCE_TIMEOUT = 5000; // After this long with no answer, the data is marked stale.
const SEARCH_DELAY = 200;

const main = document.getElementById("view");
const searchBox = document.querySelector("#search input");
let status = null;
let displayed = {}; // The path, the address and the snapshot of what is on the page.
let failure = null; // The last refresh's error.
let answeredAt; // When `status` came, by this browser's clock.
let waitingSince = null; // When the unanswered request was sent.
let redraw = null; // Shows the view's data again.
let latestRefresh = 0;
let refreshTimer;
let searchTimer;

function route() {
  const { hash } = location;
  const [path, queryText] = hash.replace(/^#\/?/, "").split("?");
  const [view, ...name] = path.split("/");
  const parameters = Object.fromEntries(new URLSearchParams(queryText));
  try {
    return { hash, path, view, name: decodeURIComponent(name.join("/")), parameters };
  } catch {
    return { hash, path, view, name: name.join("/"), parameters };
  }
}

function readTokenFromAddress() {
  const given = location.hash.match(/^#token=([^&]*)/);
  if (!given) return;
  token.set(new URLSearchParams(`t=${given[1].replaceAll("+", "%2B")}`).get("t"));
  history.replaceState(null, "", "#/");
}

function staleness() {
  if (!status?.ready) return null;
  if (waitingSince !== null && Date.now() - waitingSince > SILENCE_TIMEOUT) return "silent";
  const age = status.age_seconds + (Date.now() - answeredAt) / 1000;
  return age > status.stale_after_seconds ? "late" : null;
}

/** Shows whether the data is fresh. It also runs on a timer, since a hung daemon gives no error. */
function showFreshness() {
  const stale = staleness();
  const outdated = Boolean(stale || failure);
  if (outdated !== clock.outdated) {
    clock.outdated = outdated;
    redraw?.();
  }
  showStatus(status, failure, stale, route().view);
}

function show(path, title, content) {
  redraw = null;
  const counts = status?.incidents.critical + status?.incidents.warning;
  document.title = `${counts ? `(${counts}) ` : ""}${title} · fabwatch`;
  if (path === displayed.path) return update(main, content);
  main.replaceChildren();
  update(main, content);
  scrollTo(0, 0);
  const wanted = main.querySelector(".sign-in input") ?? (displayed.path !== undefined && main);
  if (wanted && document.activeElement !== searchBox) wanted.focus({ preventScroll: true });
  displayed = { path };
}

async function draw(current, { hash, path, view, name, parameters }) {
  const module = Object.hasOwn(VIEWS, view) && VIEWS[view];
  const snapshot = `${status.time} ${status.revision}`;
  const fresh = displayed.hash === hash && (displayed.snapshot === snapshot || module?.noRefresh);
  if (fresh) return;
  const back = h("p.centre", link("", undefined, "Back to the overview"));
  try {
    if (!module)
      show(path, "Not found", [empty("No such page", "The address may be mistyped."), back]);
    else if (!status.ready && module !== health) {
      const text = ["No source has been read yet. ", sourcesLink("See how the sources are doing.")];
      return show("starting", "Starting", empty("Waiting for the first sweep", text, "unread"));
    } else {
      const data = await module.load(name, parameters);
      if (!current()) return;
      show(path, module.title(data), module.render(data, parameters));
      redraw = () => update(main, module.render(data, parameters));
    }
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    if (!current()) return;
    show(path, "Not found", [empty("Nothing to show", sentence(error.message)), back]);
  }
  displayed = { path, hash, snapshot };
}

/** Fetches and draws the view. Answers are dropped after a newer call or a change of address. */
async function refresh() {
  const thisRefresh = ++latestRefresh;
  const wanted = route();
  const current = () => thisRefresh === latestRefresh && location.hash === wanted.hash;
  clearTimeout(refreshTimer);
  waitingSince ??= Date.now();
  let problem = null;
  try {
    const [latest, caller] = await Promise.all([get("views/status"), get("whoami")]);
    if (!current()) return;
    if (caller.role !== user.role) displayed.hash = null; // Its buttons depend on the role.
    Object.assign(user, caller);
    status = latest;
    Object.assign(kinds, status.kinds);
    Object.assign(counters, status.counters);
    answeredAt = Date.now();
    // Until the view is drawn too, what is on the page is still stale.
    if (!clock.outdated) waitingSince = answeredAt;
    clock.now = seconds(status.time) + status.age_seconds;
    showFreshness();
    await draw(current, wanted);
    if (current() && displayed.hash === wanted.hash) arrive();
  } catch (error) {
    problem = error;
    if (error.status === undefined) reportError(error);
  }
  if (!current()) return;
  main.removeAttribute("aria-busy");
  [failure, waitingSince] = [problem, null];
  showFreshness();
  if (failure?.status === 401) return show("token", "Token", signInForm());
  if (failure && displayed.path !== wanted.path) {
    const text = "The page keeps trying, and fills in when it can.";
    show("failed", "No answer", empty("Nothing to show yet", text));
  }
  refreshTimer = setTimeout(refresh, document.hidden ? 10 * POLL_INTERVAL : POLL_INTERVAL);
}

function navigate() {
  clearTimeout(searchTimer);
  readTokenFromAddress();
  leave();
  const { view, parameters } = route();
  if (document.activeElement !== searchBox)
    searchBox.value = view === "search" ? (parameters.q ?? "") : "";
  document.querySelector("dialog")?.close();
  main.setAttribute("aria-busy", "true");
  return refresh();
}

function find() {
  const target = address("search", undefined, { q: searchBox.value.trim() });
  history[route().view === "search" ? "replaceState" : "pushState"](null, "", target);
  return navigate();
}

searchBox.addEventListener("input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(find, SEARCH_DELAY);
});
searchBox.addEventListener("keydown", (event) => {
  if (event.key === "Escape") main.focus();
  if (event.key !== "ArrowDown" || route().view !== "search") return;
  event.preventDefault();
  main.querySelector(".list a")?.focus();
});
searchBox.form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await find();
  if (displayed.path === "search") main.querySelector(".list a")?.focus();
});
addEventListener("keydown", (event) => {
  const busy = event.target.closest?.("input, select, textarea, dialog");
  if (event.key !== "/" || busy || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  searchBox.focus();
  searchBox.select();
});
document.getElementById("skip").addEventListener("click", () => main.focus());
document.addEventListener(
  "visibilitychange",
  () => document.hidden || displayed.path === "token" || refresh(),
);
addEventListener("hashchange", navigate);
addEventListener("changed", () => {
  displayed.hash = null;
  refresh();
});
setInterval(showFreshness, 1000);
navigate();
