// This tab's shell in a sandbox. It outlives the page, which finds it again by its tag.

import { bytes } from "../logic/format.mjs";
import { fromBase64 } from "../logic/text.mjs";
import { call, get, randomName, stream, v1 } from "./calls.mjs";
import { Input } from "./input.mjs";

const SIGKILL = 9;
const REPLAY_BYTES = 256 * 1024;
// A frozen tab must not hold its shell up.
const STALL_MILLISECONDS = 10_000;
const COMMAND = {
  argv: ["/bin/sh", "-c", "test -x /bin/bash && exec /bin/bash -l; exec /bin/sh -l"],
  // A forgotten shell would keep its sandbox from ever being idle. Its children get neither name.
  // biome-ignore lint/suspicious/noTemplateCurlyInString: the shell expands it.
  env: { PROMPT_COMMAND: "export -n PROMPT_COMMAND; : ${TMOUT=1800}" },
  open_stdin: true,
};

// Keys may still be on their way when the terminal is left and opened again.
const inputs = new Map();

/** A fork has a copy of its parent's shell, which still goes by the parent's name. */
function ownTag(sandboxId) {
  const name = "caisson.v1.shell";
  sessionStorage.setItem(name, sessionStorage.getItem(name) ?? randomName());
  return `console-${sandboxId}-${sessionStorage.getItem(name)}`;
}

export class Shell {
  input;
  #sandboxId;
  #pid = 0;
  #offset = 0;
  // How much it had written when it was last found.
  #backlog = 0;
  // The sandbox's last change when the shell was last found.
  #updateTime;

  constructor(sandboxId) {
    this.#sandboxId = sandboxId;
    if (!inputs.has(sandboxId)) inputs.set(sandboxId, new Input());
    this.input = inputs.get(sandboxId);
  }

  /** Finds or starts the shell. True if its output does not go on from what was last shown. */
  async open(size, signal) {
    const record = v1`/sandboxes/${this.#sandboxId}`;
    const [tag, path, before] = [ownTag(this.#sandboxId), `${record}/processes`, this.#pid];
    // Any of the calls below would wake it, and the page's own record may be out of date.
    const { sandbox } = await get(record, {}, signal);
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
    // Any change may have been a rollback, after which the same pid has written other things.
    const changed = (await get(record, {}, signal)).sandbox.update_time !== this.#updateTime;
    this.#updateTime = sandbox.update_time;
    this.input.connect(this.#path("input"));
    const missed = this.#backlog - this.#offset;
    if (!changed && this.#pid === before && missed >= 0 && missed <= REPLAY_BYTES) return false;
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
    const options = { query: { offset: this.#offset, stall_ms: STALL_MILLISECONDS }, signal };
    for await (const { event } of stream("GET", this.#path("events"), options)) {
      if (event.exited) return event.exited;
      if (event.skipped) {
        this.#offset = Number(event.offset);
        await show(new TextEncoder().encode(`\r\n[${bytes(event.skipped)} of output was cut]\r\n`));
      }
      if (event.stdout === undefined) continue;
      const old = this.#offset < this.#backlog;
      this.#offset = Number(event.offset);
      await show(fromBase64(event.stdout), old);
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
