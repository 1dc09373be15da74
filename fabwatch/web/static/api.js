// The API's client. Addresses are relative, so that the page works under a proxy's prefix.

const TIMEOUT = 30_000;

class ApiError extends Error {
  /** `status` is 0 if nothing answered. */
  constructor(message, status, answer) {
    super(message);
    Object.assign(this, { status, answer });
  }
}

/** Returns a value that is stored for this tab, or in memory if storage is blocked. */
export function remembered(name) {
  const key = `fabwatch-${name} ${location.pathname}`;
  let value = null;
  try {
    value = sessionStorage.getItem(key);
  } catch {
    // Storage is blocked, so the value starts empty.
  }
  return {
    get: () => value,
    set(text) {
      value = text;
      try {
        sessionStorage.setItem(key, text);
      } catch {
        // Storage is blocked, so the value lasts until the page is loaded again.
      }
    },
  };
}

// A token that the daemon refuses is forgotten.
export const token = { ...remembered("token"), wasRefused: false };

// Whom the daemon takes this tab for, by its token or a proxy's word. Both are null for no one.
export const user = { name: null, role: null };

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (path, parameters = {}) => send("GET", path + query(parameters));

export async function send(method, path, body) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header cannot hold other characters, and no token has them.
  const sent = token.get();
  if (sent) headers.Authorization = `Bearer ${sent.replace(/[^ -~]/g, "?")}`;
  let reply, answer;
  try {
    const signal = AbortSignal.timeout(TIMEOUT);
    reply = await fetch(`api/v1/${path}`, { method, headers, signal, body: JSON.stringify(body) });
    answer = await reply.json();
  } catch {
    const why = reply
      ? `The daemon, or a proxy in front of it, sent no data (HTTP ${reply.status}).`
      : "";
    throw new ApiError(why || "The daemon cannot be reached.", 0);
  }
  const isUnknown = reply.status === 401 || (path === "whoami" && reply.ok && !answer.name);
  if (sent && sent === token.get()) {
    token.wasRefused = isUnknown;
    if (isUnknown) token.set("");
  }
  if (!reply.ok) throw new ApiError(answer.error ?? `HTTP ${reply.status}`, reply.status, answer);
  return answer;
}
