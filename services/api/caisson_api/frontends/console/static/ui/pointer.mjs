// Keeps a click on what it was aimed at.

import { useRef } from "hooks";
import { cloneElement } from "preact";
import { shared, useShared } from "./shared.mjs";
import { h } from "./tags.mjs";

/** The control in a row that the pointer was last moved onto. */
const aim = shared(null);
const release = () => aim.set(null);

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("pointermove", ({ target, pointerType }) =>
  aim.set(pointerType === "touch" ? null : (target.closest?.("a, button, .actions") ?? null)),
);
for (const name of ["keydown", "input", "hashchange"]) addEventListener(name, release, true);
document.documentElement.addEventListener("pointerleave", release);

// By the second click of a double click, another control may have taken the first one's place.
const CONTROLS = "main :is(a, button), dialog button";
addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest(CONTROLS) && swallow(event),
  true,
);

/**
 * An element whose keyed rows stay in place while the pointer is on one of their controls. A new
 * row waits, and one that has gone is struck out.
 */
export const steady = (tag, properties, rows) => h(Steady, { ...properties, tag, rows });

function Steady({ tag, rows, ...properties }) {
  const [element, shown] = [useRef(), useRef([])];
  const control = useShared(aim);
  // The control may have been replaced since, as Pause is by Resume.
  const held = useRef({});
  if (held.current.control !== control) {
    held.current = { control, inside: element.current?.contains(control) };
  }
  const present = new Map(rows.map((row) => [row.key, row]));
  const latest = (row) =>
    present.get(row.key) ?? cloneElement(row, { "data-gone": true, onClickCapture: swallow });
  shown.current = held.current.inside ? shown.current.map(latest) : rows;
  return h(tag, { ...properties, ref: element }, shown.current);
}
