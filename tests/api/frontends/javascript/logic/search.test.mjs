import assert from "node:assert/strict";
import { test } from "node:test";
import { labelsFor, matches } from "../static/logic/search.mjs";

const SANDBOX = {
  id: "abc123",
  template: "base",
  template_name: "base",
  scope: "acme/ci",
  worker_id: "one",
  state: "SANDBOX_STATE_RUNNING",
  labels: { run: "12", Owner: "Jo Doe" },
};
const found = (...queries) => queries.map((query) => matches(SANDBOX, query));

test("every word must be a part of some text, in any case", () => {
  assert.deepEqual(found("", "BC1 acme running", "acme paused"), [true, true, false]);
});

test("a label must be whole, unless it ends in * or =", () => {
  assert.deepEqual(found("run=12", "run=1", "run=1*", "run="), [true, false, true, true]);
});

test("quoted text must be whole, and may have spaces", () => {
  assert.deepEqual(found('"owner=jo doe"', '"acme"'), [true, false]);
});

test("the labels that a query found come first", () => {
  assert.deepEqual(labelsFor(SANDBOX, ""), ["Owner=Jo Doe", "run=12"]);
  assert.deepEqual(labelsFor(SANDBOX, "run="), ["run=12", "Owner=Jo Doe"]);
});
