// The one way in which anything reaches the page. A string is always text, never markup.

import { h as element, isValidElement } from "preact";
import { visible, visibleLines } from "../logic/text.mjs";

const SHOWN_ATTRIBUTES = ["title", "aria-label", "alt"];

const isProperties = (value) =>
  value?.constructor === Object && !isValidElement(value) && !Array.isArray(value);

function shown(child, spellOut) {
  if (Array.isArray(child)) return child.map((each) => shown(each, spellOut));
  return typeof child === "string" ? spellOut(child) : child;
}

/** `h(type, properties?, ...children)`, for a tag's name or a component. */
export function h(type, ...children) {
  const properties = isProperties(children[0]) ? { ...children.shift() } : {};
  for (const name of SHOWN_ATTRIBUTES) {
    if (typeof properties[name] === "string") properties[name] = visible(properties[name]);
  }
  return element(type, properties, ...shown(children, type === "pre" ? visibleLines : visible));
}

/** @type {Record<string, (...children: any[]) => any>} `const { div } = tags` is `h` for `div`. */
export const tags = new Proxy({}, { get: (_, name) => h.bind(null, name) });
