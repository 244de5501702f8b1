import assert from "node:assert/strict";
import { test } from "node:test";
import * as text from "../static/logic/text.mjs";

test("characters that hide or reorder text are escaped, and others are not", () => {
  assert.equal(text.visible("a\u202eb\u200b\n\ud800"), "a\\u{202e}b\\u{200b}\\u{a}\\u{d800}");
  assert.equal(text.visible("é 日本 🙂"), "é 日本 🙂");
});

test("a document keeps its lines and tabs, but not a lone carriage return", () => {
  assert.equal(text.visibleLines("a\r\n\tb\rc"), "a\n\tb\\u{d}c");
});

test("an edit gets back only the characters that the original had", () => {
  assert.equal(text.unescaped("new\\u{200b}\\u{a}", "old\u200b"), "new\u200b\\u{a}");
});

test("words are parted by spaces and commas", () => {
  assert.deepEqual(text.words(" a, b\nc,,"), ["a", "b", "c"]);
});

test("every byte survives base64", () => {
  const bytes = Uint8Array.from({ length: 256 }, (_, byte) => byte);
  assert.equal(text.toBase64(bytes), Buffer.from(bytes).toString("base64"));
  assert.deepEqual(text.fromBase64(text.toBase64(bytes)), bytes);
});
