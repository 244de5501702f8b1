// The tree of snapshots and forks.

import { askCreate } from "../actions/create.mjs";
import { askRollback, askRollbackToStart, lifecycleActions } from "../actions/lifecycle.mjs";
import { call, list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { flatten, lineage } from "../logic/lineage.mjs";
import { labelsOf } from "../logic/search.mjs";
import { ask } from "../ui/dialog.mjs";
import { icon } from "../ui/icons.mjs";
import {
  action,
  actions,
  badge,
  chips,
  empty,
  footnote,
  loaded,
  mono,
  PageHead,
  sandboxLink,
  stateBadge,
  when,
} from "../ui/parts.mjs";
import { stableRows } from "../ui/pointer.mjs";
import { h, tags } from "../ui/tags.mjs";

const { div, li, span, strong } = tags;
const DELETED = "SANDBOX_STATE_DELETED";
const MOST_RAILS = 16;

function useTrees() {
  async function load(signal) {
    const lists = await Promise.all([
      list(v1`/sandboxes`, "sandboxes", {}, signal),
      list(v1`/sandboxes`, "sandboxes", { states: DELETED }, signal),
      list(v1`/snapshots`, "snapshots", {}, signal),
    ]);
    const [present, deleted, snapshots] = lists.map(({ items }) => items);
    const trees = lineage([...present, ...deleted], snapshots).map(flatten);
    return {
      trees: trees.filter((rows) => rows.length > 1),
      more: lists[0].more || lists[2].more,
    };
  }
  return useLive(load, [], { every: 10_000 });
}

const nothingYet = () =>
  div(
    { class: "card" },
    empty("No snapshots or forks", "Snapshot or fork a sandbox, and its tree grows here."),
  );

const cutShort = () => footnote("Only the newest 1,000 sandboxes and snapshots are drawn.");

export function SnapshotsPage() {
  return [
    h(PageHead, {
      title: "Snapshots",
      text: "Each sandbox, with its snapshots and all that came from it.",
    }),
    loaded(useTrees(), ({ trees, more }) => [
      trees.length ? forest(trees) : nothingYet(),
      more && cutShort(),
    ]),
  ];
}

export function LineageTab({ sandbox: { id } }) {
  return loaded(useTrees(), ({ trees, more }) => {
    const own = trees.find((rows) => rows.some(({ node }) => node.sandbox?.id === id));
    return [own ? tree(own, id) : nothingYet(), more && cutShort()];
  });
}

const forest = (trees) =>
  stableRows(
    "div",
    { class: "stack" },
    trees.map((rows) => tree(rows)),
  );

const tree = (rows, currentId) =>
  stableRows(
    "ul",
    { key: rows[0].node.key, class: "card tree" },
    rows.map(({ node, rails }) =>
      li(
        {
          key: node.key,
          "data-row": true,
          "aria-level": rails.length + 1,
          "aria-current": node.id === currentId ? "true" : null,
        },
        rails.slice(-MOST_RAILS).map((goesOn, place, all) =>
          span({
            class: `rail-line ${goesOn ? "through" : ""} ${place === all.length - 1 ? "branch" : ""}`,
          }),
        ),
        span(
          {
            class: `knot ${node.snapshot ? "snapshot" : ""} ${node.children.length ? "stem" : ""}`,
          },
          icon(node.snapshot ? "camera" : node.sandbox?.parent_id ? "fork" : "box"),
        ),
        div({ class: "entry" }, node.snapshot ? snapshotRow(node) : sandboxRow(node)),
      ),
    ),
  );

function sandboxRow({ id, sandbox, parent }) {
  if (!sandbox) return div({ class: "about" }, mono(id), badge("no record"));
  const origin = sandbox.parent_id ? "forked " : `from ${sandbox.template_name}, `;
  const hasStart =
    parent &&
    !sandbox.last_snapshot_id &&
    ["running", "paused", "suspended"].includes(format.choice(sandbox.state));
  const toStart = {
    name: "Roll back to the start",
    about: `of ${id}`,
    symbol: "undo",
    compact: true,
  };
  return [
    div(
      { class: "about" },
      sandboxLink(id),
      stateBadge(sandbox),
      span({ class: "aside" }, origin, when(sandbox.create_time)),
      chips(labelsOf(sandbox).slice(0, 2), ""),
    ),
    actions(
      hasStart && may("use") && action({ ...toStart, run: () => askRollbackToStart(id) }),
      lifecycleActions(sandbox, { compact: true }),
    ),
  ];
}

function snapshotRow({ snapshot, parent: { sandbox } }) {
  const name = snapshot.name || snapshot.id;
  const tool = (verb, symbol, run, kind) =>
    action({ name: verb, about: name, symbol, run, kind, compact: true });
  return [
    div(
      { class: "about" },
      strong({ title: snapshot.id }, name),
      span(
        { class: "aside" },
        `${format.bytes(snapshot.stored_bytes)}, taken `,
        when(snapshot.create_time),
        snapshot.salvaged && " from a lost VM's disks",
        snapshot.end_time && [", ends ", when(snapshot.end_time)],
      ),
    ),
    may("use") &&
      actions(
        tool("New sandbox from", "plus", () => askCreate(snapshot.id, `Snapshot ${name}`)),
        sandbox &&
          sandbox.state !== DELETED &&
          tool("Roll back to", "undo", () => askRollback(sandbox.id, snapshot)),
        tool("Delete", "trash", () => askDelete(snapshot.id, name), "risky"),
      ),
  ];
}

const askDelete = (id, name) =>
  ask({
    title: `Delete snapshot ${name}?`,
    text: "Sandboxes that were started from it go on.",
    verb: "Delete",
    danger: true,
    submit: () => call("DELETE", v1`/snapshots/${id}`).then(() => `Deleted snapshot ${name}.`),
  });
