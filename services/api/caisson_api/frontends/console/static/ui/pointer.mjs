// Keeps a click on what it was aimed at.

import { useRef } from "hooks";
import { cloneElement } from "preact";
import { observable, useObserved } from "./observable.mjs";
import { h } from "./tags.mjs";

/** The control in a row that the pointer was last moved onto. */
const hovered = observable(null);
const release = () => hovered.set(null);
const closest = (target, selector) => target.closest?.(selector) ?? null;

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("pointermove", ({ target, pointerType }) =>
  hovered.set(pointerType === "touch" ? null : closest(target, "a, button, .actions")),
);
for (const name of ["keydown", "input", "hashchange"]) addEventListener(name, release, true);
document.documentElement.addEventListener("pointerleave", release);

// By the second click of a double click, another control may have taken the first one's place.
const CONTROLS = "main :is(a, button), dialog button";
addEventListener(
  "click",
  (event) => event.detail > 1 && closest(event.target, CONTROLS) && swallow(event),
  true,
);

/**
 * An element whose keyed rows stay in place while the pointer is on one of their controls. A new
 * row waits, and one that has gone is struck out.
 */
export const stableRows = (tag, properties, rows) => h(StableRows, { ...properties, tag, rows });

function StableRows({ tag, rows, ...properties }) {
  const [element, shown] = [useRef(null), useRef([])];
  const control = useObserved(hovered);
  // The control may have been replaced since, as Pause is by Resume.
  const held = useRef({ control: undefined, inside: false });
  if (held.current.control !== control) {
    held.current = { control, inside: element.current?.contains(control) };
  }
  const present = new Map(rows.map((row) => [row.key, row]));
  const latest = (row) =>
    present.get(row.key) ?? cloneElement(row, { "data-gone": true, onClickCapture: swallow });
  shown.current = held.current.inside ? shown.current.map(latest) : rows;
  return h(tag, { ...properties, ref: element }, shown.current);
}
