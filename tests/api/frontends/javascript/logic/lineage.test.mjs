import assert from "node:assert/strict";
import { test } from "node:test";
import { flatten, lineage } from "../static/logic/lineage.mjs";

const at = (second) => new Date(second * 1000).toISOString();
const record = (id, second, fields) => ({ id, create_time: at(second), scope: "", ...fields });
const box = (id, second, fields) => record(id, second, { template: "base", ...fields });
const DELETED = { state: "SANDBOX_STATE_DELETED" };

/** Each node's id, indented by its depth. */
const outline = (sandboxes, snapshots = []) =>
  lineage(sandboxes, snapshots)
    .flatMap(flatten)
    .map(({ node, rails }) => " ".repeat(rails.length) + node.id);

test("roots are newest first, and children oldest first", () => {
  const forks = [box("late", 4, { parent_id: "a" }), box("early", 3, { parent_id: "a" })];
  assert.deepEqual(outline([box("a", 1), box("b", 2), ...forks]), ["b", "a", " early", " late"]);
});

test("a deleted sandbox stays only while something descends from it", () => {
  const sandboxes = [box("kept", 1, DELETED), box("gone", 2, DELETED)];
  assert.deepEqual(outline(sandboxes, [record("s", 3, { sandbox_id: "kept" })]), ["kept", " s"]);
});

test("a parent with no record is known by its id", () => {
  assert.deepEqual(outline([box("fork", 1, { parent_id: "unknown" })]), ["unknown", " fork"]);
});

test("a sandbox descends only from a snapshot that it could have named", () => {
  const copy = box("copy", 5, { template: "name", scope: "acme" });
  const snapshot = (id, second, scope) =>
    record(id, second, { sandbox_id: id, name: "name", scope });
  const source = (...snapshots) =>
    lineage([copy], snapshots)
      .flatMap(flatten)
      .find(({ node }) => node.id === "copy").node.parent?.id;
  assert.equal(source(snapshot("above", 1, "")), "above");
  assert.equal(source(snapshot("above", 1, ""), snapshot("own", 2, "acme")), "own");
  assert.equal(source(snapshot("later", 6, "acme")), undefined);
  assert.equal(source(snapshot("beside", 1, "acme2")), undefined);
});

test("a rail goes on while a sibling follows", () => {
  const fork = (id, second, parent_id) => box(id, second, { parent_id });
  const [root] = lineage(
    [box("a", 1), fork("b", 2, "a"), fork("c", 3, "b"), fork("d", 4, "a")],
    [],
  );
  const rails = flatten(root).map((row) => row.rails);
  assert.deepEqual(rails, [[], [true], [true, false], [false]]);
});
