// The public REST API. The key travels only in a header, so no other page can act with it.

import { eventParser } from "../logic/event_stream.mjs";
import { shared } from "../ui/shared.mjs";

export const apiKey = shared("");
export const reachable = shared(true);
/** The error with which the api last refused the key in use. */
export const rejection = shared(null);

const UNREACHABLE = "UNREACHABLE";
const PAGE_SIZE = 1000;

export class ApiError extends Error {
  constructor({ reason, message }) {
    super(message);
    this.reason = reason.replace("ERROR_REASON_", "");
  }

  /** The api gave no answer, as opposed to a refusal. */
  get unanswered() {
    return this.reason === UNREACHABLE;
  }
}

const unreachable = (message) => new ApiError({ reason: UNREACHABLE, message });

/** A template tag for routes, which keeps each value inside its own segment. */
export const v1 = (parts, ...values) =>
  `../v1${String.raw(parts, ...values.map(encodeURIComponent))}`;

export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}=${encodeURIComponent(value)}`),
  );
  return pairs.length ? `?${pairs.join("&")}` : "";
}

async function send(method, path, { query = {}, body, signal, key = apiKey.value } = {}) {
  const request = new Request(path + queryString(query), {
    method,
    signal,
    body: body instanceof Blob ? body : JSON.stringify(body),
    headers: { authorization: `Bearer ${key}`, "content-type": mediaType(body) },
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
  const answer = await response.json().catch(() => null);
  if (typeof answer?.reason !== "string") {
    throw unreachable(`Something between here and Caisson answered ${response.status}.`);
  }
  const error = new ApiError(answer);
  if (response.status === 401 && key === apiKey.value) rejection.set(error);
  throw error;
}

const mediaType = (body) => `application/${body instanceof Blob ? "octet-stream" : "json"}`;

export const call = async (method, path, options) => (await send(method, path, options)).json();

export const get = (path, query, signal) => call("GET", path, { query, signal });

/** The first 1,000 of a list, and whether there are more. */
export async function list(path, field, query, signal) {
  const page = await get(path, { ...query, page_size: PAGE_SIZE }, signal);
  return { items: page[field], more: Boolean(page.next_page_token) };
}

async function* parts(method, path, options) {
  const reader = (await send(method, path, options)).body.getReader();
  try {
    for (let part; !(part = await reader.read()).done;) yield part.value;
  } catch {
    options?.signal?.throwIfAborted();
    throw unreachable("The connection to Caisson was cut.");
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
  if (!ended) throw unreachable("The connection to Caisson was cut.");
}

/** At most `limit` bytes, whatever size the guest claimed. */
export async function readBytes(path, options, limit) {
  const received = [];
  let size = 0;
  for await (const part of parts("GET", path, options)) {
    received.push(part);
    if ((size += part.length) > limit) break;
  }
  const blob = new Blob(received).slice(0, limit, "application/octet-stream");
  return { blob, whole: size <= limit };
}

export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
