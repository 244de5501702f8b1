// Pages are told apart by the fragment, so that the server needs to know none of them.

import { useEffect } from "hooks";
import { queryString } from "../api/calls.mjs";
import { visible } from "../logic/text.mjs";
import { shared } from "./shared.mjs";

function current() {
  const [, path = "", query] = location.hash.match(/^#\/([^?]*)(.*)/) ?? [];
  return { parts: path.split("/").filter(Boolean), query: new URLSearchParams(query) };
}

export const route = shared(current());
addEventListener("hashchange", () => route.set(current()));

export const sandboxHref = (id, tab = "", query = {}) =>
  `#/sandboxes/${encodeURIComponent(id)}${tab && `/${tab}`}${queryString(query)}`;

export const go = (href) => location.assign(href);

export function useTitle(title) {
  useEffect(() => {
    document.title = `${visible(title)} · Caisson`;
  }, [title]);
}
