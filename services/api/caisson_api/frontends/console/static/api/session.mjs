// Who is signed in. The key lasts as long as its tab, which hands it to the console's new tabs.

import { observable } from "../ui/observable.mjs";
import { apiKey, call, rejection, sleep } from "./calls.mjs";

const STORED = "caisson.v1.key";
const SIGNED_OUT = "caisson.v1.signed-out";
const UNKNOWN_KEY =
  "That key is not known here, or has expired or been revoked. Check that all of it was pasted.";
const ROLES = ["ROLE_READ", "ROLE_USE", "ROLE_ADMIN"];
const ASKING_MILLISECONDS = 250;
const RETRY_MILLISECONDS = 2000;

/** `{caller}` when signed in, `{problem}` when not, and `{waiting}` until that is known. */
export const session = observable({ waiting: true });
const tabs = new BroadcastChannel("caisson.v1.session");
let offered = "";

export const may = (role) =>
  ROLES.indexOf(session.value.caller?.role) >= ROLES.indexOf(`ROLE_${role.toUpperCase()}`);

export async function signIn(key) {
  if (!/^[!-~]+$/.test(key)) throw new Error("That is not an API key. One starts with caisson_.");
  const caller = await call("GET", "caller", { key }).catch((error) => {
    throw error.reason === "UNAUTHENTICATED" ? new Error(UNKNOWN_KEY) : error;
  });
  sessionStorage.setItem(STORED, key);
  apiKey.set(key);
  session.set({ caller });
}

export function signOut() {
  tabs.postMessage({ ended: apiKey.value });
  forget("");
}

/** A tab that has had a key of its own never takes another tab's. */
function forget(problem) {
  if (sessionStorage.getItem(STORED)) {
    sessionStorage.clear();
    sessionStorage.setItem(SIGNED_OUT, "yes");
  }
  apiKey.set("");
  session.set({ problem });
}

export async function restoreSession() {
  const ticket = takeTicket();
  let key = sessionStorage.getItem(STORED);
  let problem = "";
  if (ticket) {
    try {
      ({ key } = await call("POST", "tickets/redeem", { key: ticket }));
    } catch (error) {
      problem = error.message;
    }
  }
  if (!key && !sessionStorage.getItem(SIGNED_OUT)) key = await fromAnotherTab();
  while (key) {
    try {
      return await signIn(key);
    } catch (error) {
      if (!error.reason) return forget(error.message);
      session.set({ waiting: true, problem: error.message });
      await sleep(RETRY_MILLISECONDS);
    }
  }
  forget(problem);
}

function takeTicket() {
  const ticket = location.hash.match(/^#ticket=(\w*)/)?.[1];
  if (ticket !== undefined) history.replaceState(null, "", "#/");
  return ticket;
}

async function fromAnotherTab() {
  tabs.postMessage({ asking: true });
  await sleep(ASKING_MILLISECONDS);
  const key = offered;
  offered = "";
  return key;
}

tabs.onmessage = ({ data }) => {
  if (data.asking && apiKey.value) tabs.postMessage({ key: apiKey.value });
  if (data.key && session.value.waiting) offered = data.key;
  if (data.ended && data.ended === apiKey.value) forget("");
};
rejection.watch((error) => forget(error.message));
// A link that is pasted over an open console changes only the fragment.
addEventListener("hashchange", () => location.hash.startsWith("#ticket=") && location.reload());
