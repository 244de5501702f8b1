import assert from "node:assert/strict";
import { test } from "node:test";
import * as refusals from "../static/logic/refusals.mjs";

const { suggestRule, withRefusals } = refusals;
const denied = (fields) => ({
  sandbox_id: "box",
  kind: "AUDIT_KIND_REQUEST",
  outcome: "AUDIT_OUTCOME_DENIED",
  protocol: "https",
  host: "api.test",
  port: 443,
  method: "GET",
  path: "/a",
  reason: "",
  count: "0",
  ...fields,
});
const ruleFor = (fields) => suggestRule(denied(fields))?.rule;
const DNS = { kind: "AUDIT_KIND_DNS", protocol: "", port: 0 };

test("a rule names a port only if it is unusual", () => {
  const suggested = { rule: "api.test", url: "https://api.test:443/a", method: "GET" };
  assert.deepEqual(suggestRule(denied()), suggested);
  assert.equal(ruleFor({ protocol: "http", port: 80 }), "api.test");
  assert.equal(ruleFor({ port: 8443 }), "api.test:8443");
  assert.equal(ruleFor(DNS), "api.test");
});

test("an address, or a protocol other than the web's, needs a tcp rule", () => {
  assert.equal(ruleFor({ host: "192.0.2.1" }), "tcp://192.0.2.1:443");
  assert.equal(ruleFor({ protocol: "", port: 5432 }), "tcp://api.test:5432");
  assert.equal(ruleFor({ reason: "You need the rule tcp://api.test:443." }), "tcp://api.test:443");
});

test("a guest's host name cannot become a profile, a wildcard or several rules", () => {
  assert.equal(ruleFor({ host: "github" }), "github.");
  for (const host of ["*.test", "a.test b.test", "a.test/x", "a.test\n", ""]) {
    assert.equal(ruleFor({ host }), undefined);
  }
});

test("no rule is suggested where none would help", () => {
  const records = [
    { outcome: "AUDIT_OUTCOME_BLOCKED" },
    { action: "summary" },
    { port: 0 },
    { ...DNS, host: "1.2.0.192.in-addr.arpa" },
    { ...DNS, host: "_srv.api.test" },
  ];
  for (const fields of records) assert.equal(ruleFor(fields), undefined);
});

test("a refusal keeps its place, adds up its count and shows its newest record", () => {
  const known = withRefusals([], [denied(), denied({ host: "b.test" })]);
  const newer = [denied({ host: "c.test" }), denied({ path: "/new", count: "3" }), denied()];
  const rows = withRefusals(known, newer).map(({ rule, times, record }) => [
    rule,
    times,
    record.path,
  ]);
  assert.deepEqual(rows, [
    ["api.test", 5, "/new"],
    ["b.test", 1, "/a"],
    ["c.test", 1, "/a"],
  ]);
});

test("a full list takes no new host, and still counts the old", () => {
  const many = Array.from({ length: refusals.MAX_REFUSALS + 1 }, (_, n) =>
    denied({ host: `h${n}.test` }),
  );
  const full = withRefusals([], [...many, many[0]]);
  assert.deepEqual([full.length, full[0].times], [refusals.MAX_REFUSALS, 2]);
});

test("a lookup is asked about as a request that its host's rule covers", () => {
  const [lookup] = withRefusals([], [denied(DNS)]);
  const allow = [{ host: "api.test:8443", methods: ["POST"], paths: ["/v1"] }];
  const covered = { url: "https://api.test:8443/v1", method: "POST" };
  assert.deepEqual(refusals.requestOf(lookup, { allow }), covered);
  assert.deepEqual(refusals.requestOf(lookup), { url: "https://api.test/", method: "GET" });
});

test("a revoked secret or a denied address still refuses an allowed name", () => {
  const refusal = { record: denied({ rule: "192.0.2.0/24", reason: "Its address is denied." }) };
  const why = (deny, secrets) => refusals.whyRefused(refusal, { deny }, { secrets });
  assert.equal(why([], [{ name: "KEY", missing: true }]), "The secret KEY was revoked.");
  assert.equal(why([{ host: "192.0.2.0/24" }], []), "Its address is denied.");
  assert.equal(why([], [{ name: "KEY" }]), "");
});

test("allowing a host and undoing it leave its narrower rules alone", () => {
  const narrow = { allow: [{ host: "api.test", methods: ["GET"], paths: ["/v1"] }] };
  const wide = refusals.withHost(narrow, "api.test");
  assert.deepEqual(
    [narrow, wide].map((each) => refusals.lists(each, "api.test")),
    [false, true],
  );
  assert.equal(refusals.withHost(wide, "api.test"), wide);
  assert.deepEqual(refusals.withoutHost(wide, "api.test"), narrow);
  assert.equal(refusals.describeRule(narrow.allow[0]), "GET api.test /v1");
});
