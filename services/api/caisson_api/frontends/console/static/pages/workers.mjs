import { call, get, list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may, session } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { ask } from "../ui/dialog.mjs";
import {
  action,
  actions,
  badge,
  banner,
  card,
  empty,
  facts,
  footnote,
  grid,
  loaded,
  meter,
  mono,
  PageHead,
  when,
} from "../ui/parts.mjs";
import { h, tags } from "../ui/tags.mjs";

const { code, div, span, td, tr } = tags;
const MOST_PIPS = 24;

/** A scope that has never held anything is not listed, and a quota above it still binds it. */
async function readUsage(signal) {
  const found = await list(v1`/usages`, "usages", {}, signal);
  return found.items.length ? found : { items: [(await get(v1`/usage`, {}, signal)).usage] };
}

export function WorkersPage() {
  const usage = useLive(readUsage, [], { every: 10_000 });
  return [
    h(PageHead, {
      title: "Workers",
      text: "The hosts that run sandboxes, and their pools of warm VMs.",
    }),
    session.value.caller.scope
      ? div({ class: "card" }, empty("Only keys of the root scope see workers"))
      : h(Fleet),
    loaded(usage, quotas),
  ];
}

function Fleet() {
  const live = useLive((signal) => get(v1`/workers`, {}, signal), []);
  return loaded(live, ({ workers }) =>
    workers.length
      ? workers.map((worker) => h(WorkerCard, { key: worker.id, worker }))
      : div(
          { class: "card" },
          empty("No worker has reported", [code("caisson doctor"), " says why."]),
        ),
  );
}

function WorkerCard({ worker }) {
  const { id, capacity, pools } = worker;
  const problem = worker.online && worker.problem;
  return card(
    id,
    actions(
      worker.draining && badge("draining"),
      problem && badge("unhealthy"),
      badge(worker.lost ? "lost" : worker.online ? "online" : "offline"),
      may("admin") && drainAction(worker),
    ),
    problem && banner("bad", `It cannot start VMs. ${problem}`),
    worker.emulated &&
      banner(
        "warn",
        "Its VMs run under software emulation, which is slow and is no security boundary.",
      ),
    div(
      { class: "halves" },
      facts([
        [
          "Memory",
          meter(`Memory of ${id}`, worker.used_memory_mib, capacity.memory_mib, format.mebibytes),
        ],
        ["Sandboxes", meter(`Sandboxes on ${id}`, worker.sandboxes, capacity.sandboxes)],
        ["CPUs", `${format.number(worker.used_cpus)} promised, sharing ${capacity.cpus}`],
        ["Driver", [worker.driver, div({ class: "aside" }, worker.driver_reason)]],
        ["Platform", worker.platform],
        ["Last heartbeat", when(worker.heartbeat_time)],
      ]),
      pools.length
        ? grid(`Pools of ${id}`, ["Pool", "Shape", "Warm"], pools.map(poolRow))
        : empty("No warm pools", "The first sandbox of a template and shape starts one."),
    ),
  );
}

function drainAction({ id, draining }) {
  const askDrain = () =>
    ask({
      title: `Drain ${id}?`,
      text: "It gets no new sandboxes, and those that it has are moved by suspend and resume.",
      verb: "Drain",
      danger: true,
      submit: () => call("POST", v1`/workers/${id}/drain`),
    });
  const undrain = () => call("POST", v1`/workers/${id}/undrain`);
  return action({
    name: draining ? "Undrain" : "Drain",
    about: id,
    run: draining ? undrain : askDrain,
  });
}

const poolRow = ({ template, shape, warm, target }, place) =>
  tr(
    { key: place },
    td(template),
    td({ class: "tight muted" }, format.shape(shape)),
    td(
      span(
        { class: "pips" },
        Array.from({ length: Math.min(Math.max(target, warm), MOST_PIPS) }, (_, place) =>
          span({ class: place < warm ? "full" : "" }),
        ),
      ),
      `${warm} of ${target}`,
    ),
  );

function quotas({ items, more }) {
  const row = ({ scope, held, quota, effective_quota }) => {
    const cell = (name, field, write) => {
      const most = effective_quota?.[field];
      return td(
        meter(`${name} of ${format.scope(scope)}`, held?.[field] ?? 0, most, write),
        most !== quota?.[field] && div({ class: "aside" }, "Set above, and shared"),
      );
    };
    return tr(
      { key: scope },
      td(mono(format.scope(scope))),
      cell("Sandboxes", "sandboxes"),
      cell("CPUs", "cpus"),
      cell("Memory", "memory_mib", format.mebibytes),
      cell("Storage", "storage_mib", format.mebibytes),
    );
  };
  const headings = ["Scope and all below it", "Sandboxes", "CPUs", "Memory", "Storage"];
  return card(
    "Use against quotas",
    null,
    grid("Quotas", headings, items.map(row)),
    more && footnote("The first 1,000 scopes are shown."),
  );
}
