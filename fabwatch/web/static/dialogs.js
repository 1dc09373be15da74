// The forms and dialogs. Dialogs are outside the view, so that an update cannot disturb them.

import { get, remembered, send, token, user } from "./api.js";
import { h, update } from "./dom.js";
import { estimate, few, kindName, kinds, percent, plural, sentence } from "./format.js";
import { badge, bullets, button, field, folded, muted, notice } from "./parts.js";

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
const MAX_LENGTHS = { comment: 2000, by: 200 }; // A field's maxlength would cut a paste in silence.

const author = remembered("author");
let toastTimer;

const SHARED = "token"; // The name of whoever holds the daemon's own token.
const WRONG_TOKEN = "The daemon did not accept the token.";
const MAY_BE_SAVED = "The change may have been made all the same.";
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
    h("div", { key: "problem", role: "alert" }, token.wasRefused && notice("critical", WRONG_TOKEN)),
    h("button.primary", "Continue"),
  );
}

const durationField = () => field("For", select("duration", LENGTHS, "2h"));
export const authorField = () =>
  (user.name ?? SHARED) === SHARED &&
  field("Your name", h("input", { name: "by", value: author.get() }));

export const remark = () => [
  field("Comment", h("input", { name: "comment", autocomplete: "off" })),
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
  const [confirm, cancel] = [h("button.primary", verb), closer("Cancel")];
  // A request cannot be taken back, so the form stays until it is answered.
  const holdOpen = (event) => event.key === "Escape" && event.preventDefault();
  function setBusy(isBusy) {
    confirm.disabled = cancel.disabled = isBusy;
    dialog.setAttribute("closedby", isBusy ? "none" : "closerequest");
    (isBusy ? addEventListener : removeEventListener)("keydown", holdOpen);
  }
  const askForToken = () =>
    update(credentials, tokenField(`A change needs a token. ${WHERE_IS_THE_TOKEN}`));
  if (!user.name) askForToken();

  async function onsubmit(event) {
    event.preventDefault();
    const filled = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
    const { token: typed, ...values } = Object.fromEntries(filled.filter(([, value]) => value));
    for (const [name, most] of Object.entries(MAX_LENGTHS)) {
      const over = [...(values[name] ?? "")].length - most;
      const text = `The ${name === "by" ? "name" : name} is ${plural(over, "character")} too long.`;
      if (over > 0) return update(problem, notice("critical", text));
    }
    if (typed) token.set(typed);
    if (values.by) author.set(values.by);
    setBusy(true);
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
      const doubt = error.status === 0 && ` ${MAY_BE_SAVED}`;
      update(problem, notice("critical", refused ? WRONG_TOKEN : sentence(error.message), doubt));
    }
    setBusy(false);
  }

  const actions = h("div.actions", cancel, confirm);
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

/** Returns a function that saves one silence, however often it is called. */
function silenceSaver() {
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return (body) => send("POST", "silences", { ...body, request_id: id });
}

function silenceIncident(incident) {
  const save = silenceSaver();
  ask({
    title: `Silence incident ${incident.id}`,
    text: "No alerts are sent for it until the silence ends. fabwatch still shows it, and counts its cost.",
    fields: [durationField(), remark()],
    verb: "Silence",
    done: "Silenced.",
    submit: (values) => save({ ...values, incident: incident.id }),
  });
}

/** Adds the browser's time zone to a schedule that names none, since the page's times are local. */
const withZone = (schedule) =>
  /\/|utc$/i.test(schedule)
    ? schedule
    : `${schedule} ${Intl.DateTimeFormat().resolvedOptions().timeZone}`;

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
  const [length, save] = [durationField(), silenceSaver()];
  const schedule = h("input", { name: "every", autocomplete: "off", spellcheck: "false" });
  schedule.addEventListener("input", () => {
    length.querySelector("select").disabled = Boolean(schedule.value.trim());
  });
  const labels = Object.keys(kinds).map((kind) => [kind, kindName(kind)]);
  ask({
    title: maintenance ? "Plan a maintenance window" : "New silence",
    text: maintenance
      ? "Work on these links pages no one and is not counted as loss. At the end, fabwatch says which links came back worse."
      : "No alerts are sent for what matches, until the silence ends. fabwatch still shows it, and counts its cost.",
    fields: [
      field(
        "Nodes or ports",
        nodes,
        "Or racks and cables. Separated by spaces, such as leaf07 node[001-016] spine*:12 N03",
      ),
      !maintenance && field("Kind", select("kind", { "": "Any", ...Object.fromEntries(labels) })),
      h("div.pair", start, length),
      field("Repeat", schedule, "Such as Tue,Thu 02:00-04:00 or daily 22:00-06:00. Empty for once."),
      remark(),
    ],
    verb: maintenance ? "Plan window" : "Silence",
    done: maintenance ? "The window is planned." : "The silence is saved.",
    submit: ({ nodes: typed, kind, from, every, ...others }) =>
      save({
        ...others,
        maintenance,
        nodes: typed ? [typed] : [], // The daemon splits it, since a name can hold spaces.
        every: every && withZone(every),
        kinds: kind ? [kind] : [],
        starts_at: from && new Date(from).toISOString(),
      }),
  });
}

/** Says which alerts are sent again when a silence ends, and which are not. */
function afterEnd({ id, state, incidents }) {
  if (state === "pending") return "It has not begun, so nothing changes now.";
  const held = incidents.filter((each) => each.silenced_by.length > 1);
  const freed = incidents.filter((each) => !held.includes(each));
  const others = new Set(held.flatMap((each) => each.silenced_by).filter((x) => x !== id));
  const names = (listed) => few(listed.map((each) => `#${each.id}`));
  return [
    freed.length > 0 && `Alerts for ${names(freed)} are sent again. `,
    held.length > 0 &&
      `Alerts for ${names(held)} stay held back by ${few([...others].map((x) => `silence ${x}`))}. `,
    "New faults alert unless another silence covers them.",
  ];
}

export function endSilence(silence) {
  const scopes = { skip: "Only this time", all: "This time and all later ones" };
  const isPending = silence.state === "pending";
  ask({
    title: `End ${silence.maintenance ? "maintenance window" : "silence"} ${silence.id}`,
    text: afterEnd(silence),
    fields: [silence.repeats && field("End", select("scope", scopes)), authorField()],
    verb: "End now",
    done: isPending ? "Cancelled." : "Ended.",
    submit: ({ scope, by }) =>
      send("DELETE", `silences/${silence.id}`, { by, skip: scope === "skip" }),
  });
}

/** `type` is "node" or "port", in case a rack or a cable has the same name. */
export async function whatIf(name, type = "port") {
  const body = h("div.answer", { "aria-live": "polite" }, muted("Working it out…"));
  open(`If ${name} were taken down now`, body, h("div.actions", closer("Close")));
  try {
    const answer = await get("what-if", { target: `${type} ${name}` });
    const { verdict, reasons, jobs, notes, links, hosts_cut_off: hosts } = answer;
    const fate = ({ job, gpus, aborted, utilization_loss: loss }) =>
      `${job} (${plural(gpus, "GPU")}) would ${aborted ? "abort" : `lose ${estimate(loss, percent)}`}.`;
    update(
      body,
      h("p.line", badge(...VERDICTS[verdict]), muted(plural(links, "link"))),
      bullets([...reasons.map(sentence), ...notes]),
      jobs.length > 0 && folded(jobs.map(fate), 10, bullets, "job"),
      hosts.length > 0 &&
        h("details", h("summary", `${plural(hosts.length, "host")} cut off`), bullets(hosts)),
    );
  } catch (error) {
    update(body, notice("critical", sentence(error.message)));
  }
}
