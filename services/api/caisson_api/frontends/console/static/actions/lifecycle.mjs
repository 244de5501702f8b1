// The buttons that change a sandbox's state.

import { call, get, list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import { choice, count, firstFew, scope } from "../logic/format.mjs";
import { labelsOf } from "../logic/search.mjs";
import { ask, field } from "../ui/dialog.mjs";
import { action, chips, facts, mono, when } from "../ui/parts.mjs";
import { sandboxHref } from "../ui/route.mjs";
import { h, tags } from "../ui/tags.mjs";

const { p } = tags;

const operate = (id, verb, body) => call("POST", v1`/sandboxes/${id}/${verb}`, { body });

async function operateAndSay(id, verb, done) {
  await operate(id, verb);
  return `${done} ${id}.`;
}

const askSnapshot = ({ id }) =>
  ask({
    title: `Snapshot ${id}`,
    text: "Keeps its memory, processes and disk, to roll back to or to start others from.",
    body: field("name", "Name", {
      hint: "Optional. Letters, digits, dots, dashes and underscores, with no spaces.",
    }),
    verb: "Take snapshot",
    async submit({ name }, _, idempotency_key) {
      const { snapshot } = await operate(id, "snapshots", { name: name.trim(), idempotency_key });
      return `Took snapshot ${snapshot.name || snapshot.id}.`;
    },
  });

const askFork = ({ id }) =>
  ask({
    title: `Fork ${id}`,
    text:
      "Each fork has its memory, processes, disk, policy and secrets, and a private copy of any " +
      "volume that it writes. A fork's ports are private.",
    body: field("copies", "Copies", { type: "number", min: 1, max: 100, value: 1, required: true }),
    verb: "Fork",
    async submit({ copies }, _, idempotency_key) {
      const { sandboxes } = await operate(id, "fork", { count: Number(copies), idempotency_key });
      const next = { name: "Show the tree", href: sandboxHref(id, "snapshots") };
      return { text: `Made ${count(sandboxes.length, "fork")} of ${id}.`, next };
    },
  });

const askColdResume = ({ id }) =>
  ask({
    title: `Boot ${id} from its disk?`,
    text: "Its files stay. Its memory and processes are lost.",
    verb: "Boot",
    submit: (_, __, idempotency_key) =>
      operate(id, "resume", { cold: true, idempotency_key }).then(() => `Booted ${id}.`),
  });

function askDelete(sandbox) {
  const { id } = sandbox;
  ask({
    title: `Delete ${id}?`,
    text: sandbox.volumes.some((mount) => mount.private_copy)
      ? "Its processes end. Its disk and its private copies of volumes are erased."
      : "Its processes end, and its disk is erased. Its volumes stay.",
    body: [
      facts([
        ["Template", sandbox.template_name],
        ["Scope", mono(scope(sandbox.scope))],
        ["Labels", chips(labelsOf(sandbox), "")],
        ["Created", when(sandbox.create_time)],
      ]),
      h(SnapshotsThatStay, { id }),
    ],
    verb: "Delete",
    danger: true,
    submit: () => call("DELETE", v1`/sandboxes/${id}`).then(() => `Deleted ${id}.`),
  });
}

function SnapshotsThatStay({ id }) {
  const load = (signal) => list(v1`/snapshots`, "snapshots", { sandbox_id: id }, signal);
  const { data } = useLive(load, [id]);
  if (!data) return p("Any snapshots of it stay.");
  const names = data.items.map((each) => each.name || each.id);
  if (!names.length) return p("It has no snapshot.");
  return p(
    "Its snapshots stay, with the files and memory in them, unless they were taken as temporary: ",
    `${firstFew(names)}.`,
  );
}

export const askRollback = (id, snapshot) =>
  ask({
    title: `Roll ${id} back to ${snapshot.name || snapshot.id}?`,
    text: "All that it has done since that snapshot is lost, on the snapshot's volumes too.",
    verb: "Roll back",
    danger: true,
    async submit(_, __, idempotency_key) {
      await operate(id, "rollback", { snapshot: snapshot.id, idempotency_key });
      return `Rolled ${id} back.`;
    },
  });

/** Only for a sandbox with no snapshot of its own, which the API would otherwise choose. */
export const askRollbackToStart = (id) =>
  ask({
    title: `Roll ${id} back to its start?`,
    text: "All that it has done since it was made is lost.",
    verb: "Roll back",
    danger: true,
    submit: (_, __, idempotency_key) =>
      operate(id, "rollback", { idempotency_key }).then(() => `Rolled ${id} back.`),
  });

const askPort = ({ id }) =>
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
      const next = { name: "Open it", href: link, target: "_blank", rel: "noreferrer" };
      return { text: `Made a link to port ${port} of ${id}.`, next };
    },
  });

const RESIDENT = ["running", "paused"];
const INTACT = [...RESIDENT, "suspended"];
// Buttons of one `slot` replace each other, and so keep the keyboard's focus.
const VERBS = [
  {
    name: "Pause",
    slot: "wake",
    symbol: "pause",
    from: ["running"],
    run: ({ id }) => operateAndSay(id, "pause", "Paused"),
  },
  {
    name: "Resume",
    slot: "wake",
    symbol: "play",
    from: ["paused", "suspended"],
    run: ({ id }) => operateAndSay(id, "resume", "Resumed"),
  },
  { name: "Boot from disk", slot: "wake", symbol: "play", from: ["lost"], run: askColdResume },
  {
    name: "Suspend",
    symbol: "moon",
    from: RESIDENT,
    run: ({ id }) => operateAndSay(id, "suspend", "Suspended"),
  },
  { name: "Snapshot", symbol: "camera", from: INTACT, run: askSnapshot },
  { name: "Fork", symbol: "fork", from: INTACT, run: askFork },
  { name: "Open port", symbol: "open", from: INTACT, run: askPort, pageOnly: true },
  { name: "Delete", symbol: "trash", from: [...INTACT, "lost"], run: askDelete, kind: "risky" },
];

/** The verbs that the sandbox's state and the key's role allow. */
export function lifecycleActions(sandbox, { compact = false, slot = "" } = {}) {
  const { id, state } = sandbox;
  const offered = VERBS.filter(
    (each) =>
      may("use") &&
      each.from.includes(choice(state)) &&
      !(compact && each.pageOnly) &&
      (!slot || each.slot === slot),
  );
  return offered.map((each) =>
    action({
      slot: each.name,
      ...each,
      compact,
      about: compact && id,
      run: () => each.run(sandbox),
    }),
  );
}
