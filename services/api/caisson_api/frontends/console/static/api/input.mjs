// What is typed into a shell. It arrives in order and once, or it stops and says so. A key is never
// left out while later ones go on: that would run another command than the one that was typed.

import { toBase64 } from "../logic/text.mjs";
import { observable } from "../ui/observable.mjs";
import { call, randomName, sleep } from "./calls.mjs";

const CALL_BYTES = 16 * 1024;
const CALL_MILLISECONDS = 10_000;
const RETRY_MILLISECONDS = 500;
// After this, someone who typed a command no longer expects it to run.
const TIMEOUT_MILLISECONDS = 20_000;

export class Input {
  /** `{late}` while keys wait for a retry, and `{stopped}`, with the cause, until `resume`. */
  status = observable({});
  #path;
  // The guest counts the bytes of each writer, so it skips a repeat and refuses a gap.
  #writer;
  #waiting = [];
  #sending;

  /** Sends keys to this route from now on. */
  connect(path) {
    if (this.#sending && this.#path && path !== this.#path) this.stop("The shell was replaced.");
    this.#path = path;
    // A rollback takes the guest's count back too.
    if (!this.#sending) this.#writer = undefined;
  }

  type(bytes) {
    if (this.status.value.stopped) return;
    this.#waiting.push(bytes);
    if (!this.#sending) this.#sendAll();
  }

  /** Drops the keys that wait, and all later ones. */
  stop(cause) {
    this.#sending?.abort();
    this.#sending = this.#writer = undefined;
    this.#waiting = [];
    if (!this.status.value.stopped) this.status.set({ stopped: cause });
  }

  resume() {
    if (this.status.value.stopped) this.status.set({});
  }

  async #sendAll() {
    this.#sending = new AbortController();
    this.#writer ??= { name: randomName(), offset: 0 };
    const [{ signal }, writer] = [this.#sending, this.#writer];
    try {
      while (this.#waiting.length) {
        const all = new Uint8Array(await new Blob(this.#waiting.splice(0)).arrayBuffer());
        for (let start = 0; start < all.length; start += CALL_BYTES) {
          await this.#deliver(writer, all.subarray(start, start + CALL_BYTES), signal);
          signal.throwIfAborted();
        }
      }
      this.#sending = undefined;
      if (this.status.value.late) this.status.set({});
    } catch (error) {
      if (!signal.aborted) this.stop(causeOf(error));
    }
  }

  async #deliver(writer, bytes, stopped) {
    const end = Date.now() + TIMEOUT_MILLISECONDS;
    const post = async (body) => {
      const signal = AbortSignal.any([stopped, AbortSignal.timeout(CALL_MILLISECONDS)]);
      return call("POST", this.#path, { body, signal });
    };
    for (let problem; ;) {
      stopped.throwIfAborted();
      try {
        if (this.#path) return await send(post, writer, bytes);
      } catch (error) {
        const transient = error.transient || error.name === "TimeoutError";
        if (!transient || (writer.counted === false && !error.nothingDone)) throw error;
        problem = error;
      }
      stopped.throwIfAborted();
      this.status.set({ late: true });
      await sleep(RETRY_MILLISECONDS);
      if (Date.now() > end) throw problem ?? new Error("The shell did not start.");
    }
  }
}

async function send(post, writer, bytes) {
  const place = { writer: writer.name, offset: writer.offset };
  // The agent in an old snapshot keeps no count for a writer, and would misread the offset.
  writer.counted ??= "offset" in (await post(place));
  await post({ data: toBase64(bytes), ...(writer.counted && place) });
  writer.offset += bytes.length;
}

function causeOf({ name, reason, message }) {
  if (name === "TimeoutError") return "The shell did not take it in time.";
  return reason === "INVALID_ARGUMENT" ? "The shell went back to an earlier state." : message;
}
