// Pages are told apart by the fragment, so that the server needs to know none of them.

import { useEffect } from "hooks";
import { queryString } from "../api/calls.mjs";
import { visible } from "../logic/text.mjs";
import { observable, useObserved } from "./observable.mjs";

function current() {
  const [, path = "", query] = location.hash.match(/^#\/([^?]*)(.*)/) ?? [];
  return { parts: path.split("/").filter(Boolean), query: new URLSearchParams(query) };
}

export const route = observable(current());
addEventListener("hashchange", () => route.set(current()));

export const sandboxHref = (id, tab = "", query = {}) =>
  `#/sandboxes/${encodeURIComponent(id)}${tab && `/${tab}`}${queryString(query)}`;

export const go = (href, target) =>
  target ? open(href, target, "noopener,noreferrer") : location.assign(href);

/** Gives a way to ask, later, whether the page that is open now still is. */
export function stillHere() {
  const place = () => route.value.parts.join("/");
  const before = place();
  return () => place() === before;
}

/** As `useState`, for text that is kept in the address, and so outlasts Back and a reload. */
export function useQuery(name, usual = "") {
  function set(value) {
    const { parts } = route.value;
    const query = new URLSearchParams(route.value.query);
    if (value === usual) query.delete(name);
    else query.set(name, value);
    history.replaceState(null, "", `#/${parts.join("/")}${query.size ? `?${query}` : ""}`);
    route.set({ parts, query });
  }
  return [useObserved(route).query.get(name) ?? usual, set];
}

export function useTitle(title) {
  useEffect(() => {
    document.title = `${visible(title)} · Caisson`;
  }, [title]);
}
