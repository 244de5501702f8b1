// The public REST API. The key travels only in a header, so no other page can act with it.

import { eventParser } from "../logic/event_stream.mjs";
import { observable } from "../ui/observable.mjs";

export const apiKey = observable("");
export const reachable = observable(true);
/** The error with which the api last refused the key in use. */
export const rejection = observable(null);

const UNREACHABLE = "UNREACHABLE";
const PAGE_SIZE = 1000;
const RATE_TIMEOUT_SECONDS = 10;
const NOTHING_DONE = ["RATE_LIMITED", "NOT_RESIDENT"];
const TRANSIENT = [...NOTHING_DONE, UNREACHABLE, "UNAVAILABLE", "DEADLINE_EXCEEDED"];

export class ApiError extends Error {
  constructor({ reason, message, retry_after_seconds = 0 }) {
    super(message);
    this.retryAfter = retry_after_seconds || 1;
    this.reason = reason.replace("ERROR_REASON_", "");
  }

  /** The api gave no answer, as opposed to a refusal. */
  get unanswered() {
    return this.reason === UNREACHABLE;
  }

  /** The same call may succeed later. It may also have had its effect already. */
  get transient() {
    return TRANSIENT.includes(this.reason);
  }

  get nothingDone() {
    return NOTHING_DONE.includes(this.reason);
  }
}

const unreachable = (message) => new ApiError({ reason: UNREACHABLE, message });
const cut = () => unreachable("The connection to Caisson was cut.");

export const randomName = () => crypto.getRandomValues(new BigUint64Array(2)).join("");

/** A template tag for routes, which keeps each value inside its own segment. */
export const v1 = (parts, ...values) =>
  `../v1${String.raw(parts, ...values.map(encodeURIComponent))}`;

export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}=${encodeURIComponent(value)}`),
  );
  return pairs.length ? `?${pairs.join("&")}` : "";
}

function refusal(status, answer, key) {
  if (typeof answer?.reason !== "string") {
    return unreachable(`Something between here and Caisson answered ${status}.`);
  }
  const error = new ApiError(answer);
  if (status === 401 && key === apiKey.value) rejection.set(error);
  return error;
}

/** A call that an API rate turned away did nothing, so any call can be made again. */
async function withinRate(attempt) {
  for (let waited = 0; ;) {
    try {
      return await attempt();
    } catch (error) {
      waited += error.retryAfter;
      if (error.reason !== "RATE_LIMITED" || waited > RATE_TIMEOUT_SECONDS) throw error;
      await sleep(error.retryAfter * 1000);
    }
  }
}

async function sendOnce(method, path, options) {
  const { query = {}, body, signal, key = apiKey.value } = options ?? {};
  const request = new Request(path + queryString(query), {
    method,
    signal,
    body: JSON.stringify(body),
    headers: { authorization: `Bearer ${key}`, "content-type": "application/json" },
    credentials: "same-origin",
    redirect: "error",
  });
  let response;
  try {
    response = await fetch(request);
  } catch {
    signal?.throwIfAborted();
    reachable.set(false);
    throw unreachable("Cannot reach Caisson. Check that it is running: `caisson doctor`.");
  }
  reachable.set(true);
  if (response.ok) return response;
  throw refusal(response.status, await response.json().catch(() => null), key);
}

const send = (method, path, options) => withinRate(() => sendOnce(method, path, options));

export async function call(method, path, options) {
  const response = await send(method, path, options);
  return response.json().catch(() => {
    options?.signal?.throwIfAborted();
    throw cut();
  });
}

/** Calls `onProgress` with the bytes sent so far, which `fetch` cannot tell. */
export function putFile(path, file, { query, signal, onProgress }) {
  const attempt = (resolve, reject) => {
    signal.throwIfAborted();
    const [request, key] = [new XMLHttpRequest(), apiKey.value];
    const abort = () => request.abort();
    request.open("PUT", path + queryString(query));
    request.responseType = "json";
    request.setRequestHeader("authorization", `Bearer ${key}`);
    request.setRequestHeader("content-type", "application/octet-stream");
    request.upload.onprogress = ({ loaded }) => onProgress(loaded);
    request.onloadend = () => {
      signal.removeEventListener("abort", abort);
      if (request.status === 200) resolve();
      else reject(request.status ? refusal(request.status, request.response, key) : cut());
    };
    signal.addEventListener("abort", abort);
    request.send(file);
  };
  return withinRate(() => new Promise(attempt));
}

export const get = (path, query, signal) => call("GET", path, { query, signal });

/** The first 1,000 of a list, and whether there are more. */
export async function list(path, field, query, signal) {
  const page = await get(path, { ...query, page_size: PAGE_SIZE }, signal);
  return { items: page[field], more: Boolean(page.next_page_token) };
}

async function* parts(method, path, options) {
  const reader = (await send(method, path, options)).body.getReader();
  try {
    for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
  } catch {
    options?.signal?.throwIfAborted();
    throw cut();
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function* stream(method, path, options) {
  const [decoder, parse] = [new TextDecoder(), eventParser()];
  let ended = false;
  // Reading to the very end leaves the connection fit for another call.
  for await (const part of parts(method, path, options)) {
    for (const { name, data } of parse(decoder.decode(part, { stream: true }))) {
      if (name === "error") throw new ApiError(data);
      if (name === "end") ended = true;
      else yield data;
    }
  }
  if (!ended) throw cut();
}

/** At most `limit` bytes, whatever size the guest claimed. */
export async function readBytes(path, options, limit) {
  const received = [];
  let size = 0;
  for await (const part of parts("GET", path, options)) {
    received.push(part);
    size += part.length;
    if (size > limit) break;
  }
  const blob = new Blob(received).slice(0, limit, "application/octet-stream");
  return { blob, whole: size <= limit };
}

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
