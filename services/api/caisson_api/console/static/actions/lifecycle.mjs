// The buttons that move a sandbox through its life.

import { call, get, v1 } from "../api/calls.mjs";
import { may } from "../api/session.mjs";
import { choice, count } from "../logic/format.mjs";
import { ask, field } from "../ui/dialog.mjs";
import { action } from "../ui/parts.mjs";
import { go, sandboxHref } from "../ui/route.mjs";

const move = (id, name, body) => call("POST", v1`/sandboxes/${id}/${name}`, { body });

async function plainMove(id, name, done) {
  await move(id, name);
  return `${done} ${id}.`;
}

const askSnapshot = (id) =>
  ask({
    title: `Snapshot ${id}`,
    text: "Keeps its memory, processes and disk, to roll back to or to start others from.",
    body: field("name", "Name", {
      hint: "Optional. Letters, digits, dots, dashes and underscores.",
    }),
    verb: "Take snapshot",
    async submit({ name }) {
      const { snapshot } = await move(id, "snapshots", { name: name.trim() });
      return `Took snapshot ${snapshot.name || snapshot.id}.`;
    },
  });

const askFork = (id) =>
  ask({
    title: `Fork ${id}`,
    text: "Each copy has its memory, processes, disk, policy and secrets.",
    body: field("copies", "Copies", { type: "number", min: 1, max: 100, value: 1, required: true }),
    verb: "Fork",
    async submit({ copies }) {
      const { sandboxes } = await move(id, "fork", { count: Number(copies) });
      go(sandboxHref(id, "snapshots"));
      return `Made ${count(sandboxes.length, "fork")} of ${id}.`;
    },
  });

const askColdResume = (id) =>
  ask({
    title: `Boot ${id} from its disk?`,
    text: "Its files stay. Its memory and processes are lost.",
    verb: "Boot",
    submit: () => move(id, "resume", { cold: true }).then(() => `Booted ${id}.`),
  });

const askDelete = (id) =>
  ask({
    title: `Delete ${id}?`,
    text: "Its processes and files are gone for good. Its volumes stay.",
    verb: "Delete",
    danger: true,
    submit: () => call("DELETE", v1`/sandboxes/${id}`).then(() => `Deleted ${id}.`),
  });

export const askRollback = (id, snapshot) =>
  ask({
    title: `Roll ${id} back to ${snapshot.name || snapshot.id}?`,
    text: "All that it has done since that snapshot is lost.",
    verb: "Roll back",
    danger: true,
    submit: () => move(id, "rollback", { snapshot: snapshot.id }).then(() => `Rolled ${id} back.`),
  });

const askPort = (id) =>
  ask({
    title: "Open a port",
    text: "Opens a server of this sandbox in a new tab, on an origin of its own, for an hour.",
    body: field("port", "Port", {
      type: "number",
      min: 1,
      max: 65535,
      value: 8000,
      required: true,
    }),
    verb: "Open",
    async submit({ port }) {
      const { link } = await get(v1`/sandboxes/${id}/ports/${Number(port)}`);
      open(link, "_blank", "noopener,noreferrer");
    },
  });

const AWAKE = ["running", "paused"];
const WHOLE = [...AWAKE, "suspended"];
// Buttons of one `slot` replace each other, and so keep the keyboard's focus.
const MOVES = [
  {
    name: "Pause",
    slot: "wake",
    symbol: "pause",
    from: ["running"],
    run: (id) => plainMove(id, "pause", "Paused"),
  },
  {
    name: "Resume",
    slot: "wake",
    symbol: "play",
    from: ["paused", "suspended"],
    run: (id) => plainMove(id, "resume", "Resumed"),
  },
  { name: "Boot from disk", slot: "wake", symbol: "play", from: ["lost"], run: askColdResume },
  {
    name: "Suspend",
    symbol: "moon",
    from: AWAKE,
    run: (id) => plainMove(id, "suspend", "Suspended"),
  },
  { name: "Snapshot", symbol: "camera", from: WHOLE, run: askSnapshot },
  { name: "Fork", symbol: "fork", from: WHOLE, run: askFork },
  { name: "Open port", symbol: "open", from: WHOLE, run: askPort, roomy: true },
  { name: "Delete", symbol: "trash", from: [...WHOLE, "lost"], run: askDelete, kind: "risky" },
];

/** The moves that the sandbox's state and the key's role allow. */
export function lifecycleActions({ id, state }, { compact = false, slot } = {}) {
  const offered = MOVES.filter(
    (each) =>
      may("use") &&
      each.from.includes(choice(state)) &&
      !(compact && each.roomy) &&
      (!slot || each.slot === slot),
  );
  return offered.map((each) =>
    action({ slot: each.name, ...each, compact, about: compact && id, run: () => each.run(id) }),
  );
}
