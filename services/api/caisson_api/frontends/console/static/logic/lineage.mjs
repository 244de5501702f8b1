// The tree of sandboxes, their snapshots, and what was forked or started from them.

const DELETED = "SANDBOX_STATE_DELETED";
const made = (record) => Date.parse(record.create_time);
const within = (inner, outer) => !outer || inner === outer || inner.startsWith(`${outer}/`);

/**
 * Gives the roots, newest first. A node is `{key, id, sandbox, snapshot, parent, children}`, and
 * has neither record if it is a sandbox that is known only by its id. A deleted sandbox stays
 * only while something descends from it.
 */
export function lineage(sandboxes, snapshots) {
  const nodes = new Map();
  const node = (kind, id) => {
    const key = `${kind} ${id}`;
    if (!nodes.has(key)) nodes.set(key, { key, id, children: [] });
    return nodes.get(key);
  };
  for (const snapshot of snapshots) {
    const parent = node("sandbox", snapshot.sandbox_id);
    Object.assign(node("snapshot", snapshot.id), { snapshot, parent });
  }
  for (const sandbox of sandboxes) {
    const source = !sandbox.parent_id && sourceOf(sandbox, snapshots);
    const parent = sandbox.parent_id
      ? node("sandbox", sandbox.parent_id)
      : source && node("snapshot", source.id);
    Object.assign(node("sandbox", sandbox.id), { sandbox, parent });
  }
  const kept = new Set();
  for (let each of nodes.values()) {
    const alive = each.snapshot || (each.sandbox && each.sandbox.state !== DELETED);
    for (; alive && each && !kept.has(each); each = each.parent) kept.add(each);
  }
  const time = (each) => made(each.snapshot ?? each.sandbox ?? {}) || 0;
  const roots = [];
  for (const each of [...kept].sort((a, b) => time(a) - time(b) || (a.key < b.key ? -1 : 1))) {
    (each.parent?.children ?? roots).push(each);
  }
  return roots.reverse();
}

/** A sandbox records only the name that it was asked for, which a later snapshot may have taken. */
function sourceOf(sandbox, snapshots) {
  const named = snapshots.filter(
    (snapshot) =>
      [snapshot.id, snapshot.name].includes(sandbox.template) &&
      made(snapshot) <= made(sandbox) &&
      (within(sandbox.scope, snapshot.scope) || within(snapshot.scope, sandbox.scope)),
  );
  return named.find((snapshot) => snapshot.scope === sandbox.scope) ?? named[0];
}

/** The tree in reading order. `rails` says, for each level, whether a sibling follows there. */
export function flatten(root) {
  const rows = [];
  const waiting = [{ node: root, rails: [] }];
  while (waiting.length) {
    const { node, rails } = waiting.pop();
    rows.push({ node, rails });
    const last = node.children.length - 1;
    const below = node.children.map((node, place) => ({ node, rails: [...rails, place < last] }));
    waiting.push(...below.reverse());
  }
  return rows;
}
