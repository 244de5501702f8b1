// This tab's shell in a sandbox. It outlives the page, which finds it again by its tag.

import { fromBase64, toBase64 } from "../logic/text.mjs";
import { call, get, stream, v1 } from "./calls.mjs";

const SIGKILL = 9;
const INPUT_BYTES = 64 * 1024;
const REPLAY_BYTES = 256 * 1024;
const COMMAND = {
  argv: ["/bin/sh", "-c", "test -x /bin/bash && exec /bin/bash -l; exec /bin/sh -l"],
  // A forgotten shell would keep its sandbox from ever being idle. Its children get neither name.
  env: { PROMPT_COMMAND: "export -n PROMPT_COMMAND; : ${TMOUT=1800}" },
  open_stdin: true,
  drop_unattended_output: true,
};

function ownTag() {
  const name = "caisson.v1.shell";
  const fresh = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  sessionStorage.setItem(name, sessionStorage.getItem(name) ?? fresh);
  return sessionStorage.getItem(name);
}

export class Shell {
  #sandboxId;
  #pid = 0;
  #offset = 0;
  // How much it had written when it was last found.
  #backlog = 0;
  #typed = [];
  #sending = false;

  constructor(sandboxId) {
    this.#sandboxId = sandboxId;
  }

  /** Finds or starts the shell. True if its output does not go on from what was last shown. */
  async open(size, signal) {
    const [tag, path, before] = [ownTag(), v1`/sandboxes/${this.#sandboxId}/processes`, this.#pid];
    // Any of the calls below would wake it, and the page's own record may be out of date.
    const { sandbox } = await get(v1`/sandboxes/${this.#sandboxId}`, {}, signal);
    if (sandbox.state !== "SANDBOX_STATE_RUNNING") throw new Error("The sandbox is not running.");
    const { processes } = await get(path, {}, signal);
    this.#pid = processes.find((each) => each.tag === tag && !each.exit)?.pid ?? 0;
    this.#backlog = 0;
    if (this.#pid) {
      this.#backlog = await this.#outputSoFar(signal);
      await this.resize(size);
    } else {
      const body = { command: { ...COMMAND, tag, terminal: size }, detach: true };
      for await (const { event } of stream("POST", path, { body })) this.#pid ||= event.started;
    }
    // After a rollback it has written less than was shown.
    const missed = this.#backlog - this.#offset;
    if (this.#pid === before && missed >= 0 && missed <= REPLAY_BYTES) return false;
    this.#offset = Math.max(this.#backlog - REPLAY_BYTES, 0);
    return true;
  }

  async #outputSoFar(signal) {
    const events = stream("GET", this.#path("events"), { query: { from_now: true }, signal });
    for await (const { event } of events) return Number(event.offset);
    return 0;
  }

  /** Awaits `show(bytes, old)` for all the output, and gives the exit. */
  async follow(show, signal) {
    const options = { query: { offset: this.#offset }, signal };
    for await (const { event } of stream("GET", this.#path("events"), options)) {
      if (event.exited) return event.exited;
      if (event.stdout === undefined) continue;
      const old = this.#offset < this.#backlog;
      this.#offset = Number(event.offset);
      await show(fromBase64(event.stdout), old);
    }
  }

  /** One call at a time, which keeps the keys in order. */
  async type(bytes) {
    this.#typed.push(bytes);
    if (this.#sending) return;
    this.#sending = true;
    try {
      while (this.#typed.length) {
        const waiting = new Blob(this.#typed.splice(0));
        const all = new Uint8Array(await waiting.arrayBuffer());
        for (let start = 0; start < all.length; start += INPUT_BYTES) {
          const data = toBase64(all.subarray(start, start + INPUT_BYTES));
          await call("POST", this.#path("input"), { body: { data } });
        }
      }
    } finally {
      this.#typed = [];
      this.#sending = false;
    }
  }

  resize(size) {
    return call("POST", this.#path("resize"), { body: { size } });
  }

  end() {
    return call("POST", this.#path("signal"), { body: { signal: SIGKILL } });
  }

  #path(action) {
    return v1`/sandboxes/${this.#sandboxId}/processes/${this.#pid}/${action}`;
  }
}
