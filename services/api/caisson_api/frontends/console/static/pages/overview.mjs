import { get, stream, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { useRef } from "hooks";
import * as format from "../logic/format.mjs";
import { describeRule } from "../logic/refusals.mjs";
import { labelsOf } from "../logic/search.mjs";
import { card, chips, empty, facts, loaded, mono, muted, sandboxLink, when } from "../ui/parts.mjs";
import { Plot } from "../ui/plot.mjs";
import { h, tags } from "../ui/tags.mjs";

const { div, li, ol, span } = tags;
const MOST_EVENTS = 50;
const TROUBLES = ["lost", "out_of_memory", "checkpoint_failed", "recover_failed", "store_wait_began"];
const TIMERS = [
  ["idle_pause_seconds", "Pauses after % idle"],
  ["idle_suspend_seconds", "Suspends after % idle"],
  ["timeout_seconds", "Times out after %"],
  ["retention_seconds", "Kept % once suspended"],
  ["checkpoint_seconds", "Checkpoints every %"],
];

export const OverviewTab = ({ sandbox }) => [
  div({ class: "columns three" }, h(Usage, { sandbox, withDisk: true })),
  div(
    { class: "columns" },
    card("Details", null, details(sandbox)),
    h(History, { id: sandbox.id }),
  ),
];

export function Usage({ sandbox: { id, state, shape }, withDisk }) {
  const { data, error } = useLive((signal) => get(v1`/sandboxes/${id}/metrics`, {}, signal), [id]);
  const samples = data?.samples ?? [];
  const running = state === "SANDBOX_STATE_RUNNING";
  const absent = running ? (error?.message ?? "Waiting for a reading") : "No readings";
  const plot = (name, tone, field, top, write) => {
    const points = samples.map((each) => ({
      time: Date.parse(each.time),
      value: Number(each[field]),
    }));
    return h(Plot, { name, tone, points, top, write, absent });
  };
  return [
    plot("CPU", "cpu", "cpu_permille", 1000, (value) => `${Math.round(value / 10)}%`),
    plot("Memory", "memory", "memory_used_bytes", shape.memory_mib * 2 ** 20, format.bytes),
    withDisk && plot("Disk", "disk", "disk_used_bytes", shape.disk_mib * 2 ** 20, format.bytes),
  ];
}

function details(sandbox) {
  const { policy, timers, volumes, lease_seconds } = sandbox;
  const set = TIMERS.filter(([name]) => timers?.[name]);
  const mounts = volumes.map(
    ({ volume, path, read_only, private_copy }) =>
      `${volume}:${path}${read_only ? " (read-only)" : private_copy ? " (private copy)" : ""}`,
  );
  return facts([
    ["Scope", mono(format.scope(sandbox.scope))],
    ["Worker", sandbox.worker_id && `${sandbox.worker_id} (${sandbox.driver})`],
    ["Forked from", sandbox.parent_id && sandboxLink(sandbox.parent_id)],
    ["Network", policy?.open ? "Open" : chips((policy?.allow ?? []).map(describeRule))],
    ["Denied", chips((policy?.deny ?? []).map(describeRule), "")],
    ["Ports", sandbox.ingress?.public ? "Public" : "Private"],
    ["Secrets", chips(sandbox.secrets)],
    ["Volumes", chips(mounts)],
    ["Labels", chips(labelsOf(sandbox))],
    ["Timers", set.map(([name, text]) => text.replace("%", format.span(timers[name]))).join(". ")],
    ["Last checkpoint", when(sandbox.checkpoint_time)],
    ["Deadline", when(sandbox.deadline)],
    ["Lifetime ends", when(sandbox.end_time)],
    ["Lease", lease_seconds > 0 && `Ends ${format.span(lease_seconds)} after its client has gone`],
  ]);
}

function History({ id }) {
  const newest = useRef([]);
  const live = useLive(
    async (signal) => {
      const query = { sandbox_id: id, after: newest.current[0]?.sequence ?? 0 };
      for await (const { event } of stream("GET", v1`/events`, { query, signal })) {
        newest.current = [event, ...newest.current].slice(0, MOST_EVENTS);
      }
      return newest.current;
    },
    [id],
  );
  const entry = ({ sequence, kind, detail, time }) =>
    li(
      { key: sequence },
      span(
        { class: TROUBLES.includes(kind) ? "bad" : "" },
        kind.replaceAll("_", " "),
        detail && muted(` ${detail}`),
      ),
      muted(when(time)),
    );
  return card(
    "History",
    null,
    loaded(live, (events) =>
      events.length ? ol({ class: "history" }, events.map(entry)) : empty("No events are kept"),
    ),
  );
}
