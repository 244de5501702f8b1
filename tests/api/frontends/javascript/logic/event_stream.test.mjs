import assert from "node:assert/strict";
import { test } from "node:test";
import { eventParser } from "../static/logic/event_stream.mjs";

const STREAM = 'data: {"n":1}\n\n: keep-alive\n\nevent: end\ndata: {}\n\n';
const EVENTS = [
  { name: "message", data: { n: 1 } },
  { name: "end", data: {} },
];

test("the events are the same wherever the stream is cut", () => {
  for (let cut = 0; cut <= STREAM.length; cut++) {
    const parse = eventParser();
    assert.deepEqual([...parse(STREAM.slice(0, cut)), ...parse(STREAM.slice(cut))], EVENTS);
  }
});

test("an event is not given before its blank line", () => {
  assert.deepEqual(eventParser()('data: {"n":1}\n'), []);
});
