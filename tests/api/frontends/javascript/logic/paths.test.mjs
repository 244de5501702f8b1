import assert from "node:assert/strict";
import { test } from "node:test";
import { ancestry, baseName, join, parentOf, pictureType } from "../static/logic/paths.mjs";

test("the root is its own name and parent", () => {
  assert.deepEqual(["/", "/a", "/a/b"].map(baseName), ["/", "a", "b"]);
  assert.deepEqual(["/", "/a", "/a/b"].map(parentOf), ["/", "/", "/a"]);
});

test("a join doubles no slash, and keeps an absolute name", () => {
  assert.deepEqual([join("/", "a"), join("/a", "b"), join("/a", "/b")], ["/a", "/a/b", "/b"]);
});

test("a path's ancestry runs from the root to itself", () => {
  assert.deepEqual(ancestry("/"), ["/"]);
  assert.deepEqual(ancestry("/a//b/"), ["/", "/a", "/a/b"]);
});

test("a picture is known by its first bytes, and SVG is none", () => {
  const type = (start) => pictureType(Buffer.from(start, "latin1"));
  assert.equal(type("\x89PNG\r\n\x1a\n"), "image/png");
  assert.equal(type("\xff\xd8\xff\xe0"), "image/jpeg");
  assert.equal(type("GIF89a"), "image/gif");
  assert.equal(type("RIFF\n\r\0\0WEBP"), "image/webp");
  for (const other of ["<svg/>", "RIFF\0\0\0\0WAVE", ""]) assert.equal(type(other), undefined);
});
