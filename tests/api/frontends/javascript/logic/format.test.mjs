import assert from "node:assert/strict";
import { test } from "node:test";
import * as format from "../static/logic/format.mjs";

test("a size takes the largest unit that it fills, and never rounds up to 1024", () => {
  const sizes = [0, 1023, 1024, 1536, 1023.6 * 1024, 1.25 * 2 ** 30, 2 ** 70];
  const shown = ["0 B", "1023 B", "1 KiB", "1.5 KiB", "1 MiB", "1.25 GiB", "1024 EiB"];
  assert.deepEqual(sizes.map(format.bytes), shown);
});

test("the API's 64-bit numbers, which are strings, count as numbers", () => {
  assert.equal(format.bytes("2048"), "2 KiB");
  assert.equal(format.count("1", "file"), "1 file");
  assert.equal(format.count("1200", "sandbox", "sandboxes"), "1,200 sandboxes");
});

test("a span rounds down to its largest unit", () => {
  const shown = ["0 s", "59 s", "1 min", "1 h", "2 d"];
  assert.deepEqual([0, 59, 60, 7199, 172800].map(format.span), shown);
});

test("a time is past, to come or just now", () => {
  const time = "2030-01-01T00:00:00Z";
  const after = (seconds) => format.ago(time, Date.parse(time) + seconds * 1000);
  assert.deepEqual([120, -120, 9, -9].map(after), [
    "2 min ago",
    "in 2 min",
    "just now",
    "just now",
  ]);
});

test("a date is local, and its hours begin at 00", () => {
  assert.match(format.dateAndClock(new Date(2030, 0, 2, 0, 4, 5)), /^2030-01-02 00\D04\D05$/);
});

test("a long list names five and counts the rest", () => {
  assert.equal(format.firstFew([..."abcde"]), "a, b, c, d, e");
  assert.equal(format.firstFew([..."abcdefg"], " "), "a b c d e and 2 more");
});

test("shapes, scopes, enums and modes read as people write them", () => {
  assert.equal(format.shape({ cpus: 2, memory_mib: 512 }), "2 CPUs · 512 MiB");
  assert.deepEqual(["", "acme/ci"].map(format.scope), ["/", "acme/ci"]);
  assert.equal(format.choice("SANDBOX_STATE_RUNNING"), "running");
  assert.equal(format.permissions(0o100751), "rwxr-x--x");
});
