// The forms and dialogs. Dialogs are outside the view, so that an update cannot disturb them.

import { get, remembered, send, token, user } from "./api.js";
import { h, update } from "./dom.js";
import { estimate, few, kindName, kinds, percent, plural, sentence } from "./format.js";
import { badge, bullets, button, field, muted, notice } from "./parts.js";

const LENGTHS = {
  "1h": "1 hour",
  "2h": "2 hours",
  "8h": "8 hours",
  "1d": "1 day",
  "7d": "7 days",
  "30d": "30 days",
};
const VERDICTS = {
  safe: ["ok", "Safe now"],
  probably: ["warning", "Probably safe"],
  unknown: ["unread", "Cannot tell"],
  unsafe: ["critical", "Not safe now"],
};
const TOAST_DURATION = 5000;

const author = remembered("author");
let toastTimer;

const SHARED = "token"; // The name of whoever holds the daemon's own token.
const WRONG_TOKEN = "The daemon did not accept the token.";
const WHERE_IS_THE_TOKEN =
  "Use your own, or the one in the file named token in the daemon's state folder. This tab keeps it until it is closed.";

function select(name, options, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", { name }, Object.entries(options).map(option));
}

function tokenField(hint) {
  const properties = { name: "token", type: "password", required: true, autocomplete: "off" };
  return field("Token", h("input", properties), hint);
}

/** Returns the form that replaces the view when reads need the token. */
export function signInForm() {
  function onsubmit(event) {
    event.preventDefault();
    token.set(new FormData(event.target).get("token").trim());
    dispatchEvent(new Event("changed"));
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "This daemon needs a token"),
    tokenField(WHERE_IS_THE_TOKEN),
    h("div", { key: "problem", role: "alert" }, token.get() && notice("critical", WRONG_TOKEN)),
    h("button.primary", "Continue"),
  );
}

const durationField = () => field("For", select("duration", LENGTHS, "2h"));
export const authorField = () =>
  (user.name ?? SHARED) === SHARED &&
  field("Your name", h("input", { name: "by", maxlength: 200, value: author.get() }));

export const remark = () => [
  field("Comment", h("input", { name: "comment", maxlength: 2000, autocomplete: "off" })),
  authorField(),
];

function open(title, ...content) {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const closer = (text) => button(text, (event) => event.target.closest("dialog").close());

/** Returns a button that leads to a write, unless the daemon would refuse this user. */
export const changeButton = (...parts) => user.role !== "viewer" && button(...parts);

/**
 * Opens a form, passes its filled fields to `submit`, and returns the button that confirms.
 * The form stays open if `submit` throws or returns nothing.
 */
export function ask({ title, text, fields = [], verb, done, submit }) {
  const [credentials, problem] = [h("div"), h("div", { role: "alert" })];
  const confirm = h("button.primary", verb);
  const askForToken = () =>
    update(credentials, tokenField(`A change needs a token. ${WHERE_IS_THE_TOKEN}`));
  if (!user.name) askForToken();

  async function onsubmit(event) {
    event.preventDefault();
    const filled = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    const { token: typed, ...values } = Object.fromEntries(filled.filter(([, value]) => value));
    if (typed) token.set(typed);
    if (values.by) author.set(values.by);
    confirm.disabled = true;
    try {
      const answer = await submit(values);
      update(problem);
      if (answer) {
        dialog.close();
        toast(typeof done === "function" ? done(answer) : done, answer.warning);
      }
      dispatchEvent(new Event("changed"));
    } catch (error) {
      const refused = error.status === 401;
      if (refused) askForToken();
      update(problem, notice("critical", refused ? WRONG_TOKEN : sentence(error.message)));
    }
    confirm.disabled = false;
  }

  const actions = h("div.actions", closer("Cancel"), confirm);
  const dialog = open(
    title,
    h("form", { onsubmit }, text && h("p.muted", text), fields, credentials, problem, actions),
  );
  return confirm;
}

/** Asks for a token, and then calls `next`. */
export const signIn = (next) =>
  ask({
    title: "Sign in",
    verb: "Continue",
    done: ({ name }) => `Signed in as ${name}.`,
    async submit() {
      if (!Object.assign(user, await get("whoami")).name) throw new Error(WRONG_TOKEN);
      setTimeout(next); // Once this dialog has closed.
      return user;
    },
  });

function toast(text, warning) {
  const place = document.getElementById("toast");
  update(place, warning ? notice("warning", `${text} ${warning}`) : notice("ok", text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => update(place), TOAST_DURATION * (warning ? 4 : 1));
}

/** Returns the buttons for an incident's state. A repair covers only `link`, if that is given. */
export const incidentButtons = (incident, link) => [
  incident.state === "open" && changeButton("Acknowledge", () => acknowledge(incident), "primary"),
  !incident.resolved_at && changeButton("Silence", () => silenceIncident(incident)),
  incident.repairable && changeButton("Mark repaired", () => markRepaired(incident, link)),
];

const acknowledge = (incident) =>
  ask({
    title: `Acknowledge incident ${incident.id}`,
    text: "Tells others that someone is on it. The incident stays open until the fault clears.",
    fields: remark(),
    verb: "Acknowledge",
    done: "Acknowledged.",
    submit: (values) => send("POST", `incidents/${incident.id}/ack`, values),
  });

const markRepaired = (incident, link) =>
  ask({
    title: `Mark incident ${incident.id} as repaired`,
    text: [
      incident.ports.length > 2 &&
        (link
          ? `It covers only the link at ${link}. `
          : "It covers all of this incident's links, except those that are still seen to be faulty. Flapping links stay open until the repair has held. "),
      "fabwatch then watches, and says whether the repair held.",
    ],
    fields: remark(),
    verb: "Mark repaired",
    done: ({ repair }) =>
      [
        repair?.covers.length ? `Marked as repaired: ${few(repair.covers)}.` : "Marked as repaired.",
        repair?.left_open.length > 0 && `Still open: ${few(repair.left_open)}.`,
        repair?.summary,
      ]
        .filter(Boolean)
        .join(" "),
    submit: (values) =>
      send("POST", `incidents/${incident.id}/repaired`, { ...values, links: link && [link] }),
  });

const silenceIncident = (incident) =>
  ask({
    title: `Silence incident ${incident.id}`,
    text: "No alerts are sent for it until the silence ends. fabwatch still shows it, and counts its cost.",
    fields: [durationField(), remark()],
    verb: "Silence",
    done: "Silenced.",
    submit: (values) => send("POST", "silences", { ...values, incident: incident.id }),
  });

/** Opens the form for a maintenance window, or for a silence of nodes or of a kind. */
export function silenceNodes(maintenance, name = "") {
  const nodes = h("input", {
    name: "nodes",
    value: name,
    required: maintenance,
    autocomplete: "off",
    spellcheck: "false",
  });
  const startInput = h("input", { name: "from", type: "datetime-local" });
  const start = field("From", startInput, "Leave it empty to start now.");
  const labels = Object.keys(kinds).map((kind) => [kind, kindName(kind)]);
  ask({
    title: maintenance ? "Plan a maintenance window" : "New silence",
    text: maintenance
      ? "Work on these links pages no one and is not counted as loss. At the end, fabwatch says which links came back worse."
      : "No alerts are sent for what matches, until the silence ends. fabwatch still shows it, and counts its cost.",
    fields: [
      field("Nodes or ports", nodes, "Separated by spaces, such as leaf07 node[001-016] spine*:12"),
      !maintenance && field("Kind", select("kind", { "": "Any", ...Object.fromEntries(labels) })),
      h("div.pair", start, durationField()),
      remark(),
    ],
    verb: maintenance ? "Plan window" : "Silence",
    done: maintenance ? "The window is planned." : "Silenced.",
    submit: ({ nodes: typed, kind, from, ...others }) =>
      send("POST", "silences", {
        ...others,
        maintenance,
        nodes: typed === name ? [name] : (typed?.split(/\s+/) ?? []), // A switch's name can hold spaces.
        kinds: kind ? [kind] : [],
        starts_at: from && new Date(from).toISOString(),
      }),
  });
}

export const endSilence = (silence) =>
  ask({
    title: `End ${silence.maintenance ? "maintenance window" : "silence"} ${silence.id}`,
    text: "Alerts for what it covers are sent again.",
    fields: authorField(),
    verb: "End now",
    done: "Ended.",
    submit: (values) => send("DELETE", `silences/${silence.id}`, values),
  });

export async function whatIf(target) {
  const body = h("div.answer", { "aria-live": "polite" }, muted("Working it out…"));
  open(`If ${target} were taken down now`, body, h("div.actions", closer("Close")));
  try {
    const { verdict, reasons, jobs, notes, links } = await get("what-if", { target });
    const slowed = jobs.filter((job) => !job.aborted).slice(0, 10); // The reasons name the others.
    const loss = (job) =>
      `${job.job} (${plural(job.gpus, "GPU")}) would lose ${estimate(job.utilization_loss, percent)}.`;
    const summary = h("p.line", badge(...VERDICTS[verdict]), muted(plural(links, "link")));
    update(body, summary, bullets([...reasons.map(sentence), ...slowed.map(loss), ...notes]));
  } catch (error) {
    update(body, notice("critical", sentence(error.message)));
  }
}
