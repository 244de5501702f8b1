import { useState } from "hooks";
import { askCreate } from "../actions/create.mjs";
import { lifecycleActions } from "../actions/lifecycle.mjs";
import { list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { labelsOf, matches } from "../logic/search.mjs";
import {
  action,
  actions,
  chips,
  empty,
  footnote,
  grid,
  loaded,
  mono,
  muted,
  PageHead,
  sandboxLink,
  searchBox,
  segments,
  stateBadge,
  when,
} from "../ui/parts.mjs";
import { h, tags } from "../ui/tags.mjs";

const { button, code, div, td, tr } = tags;
const VIEWS = ["All", "Running", "Paused", "Suspended", "Lost", "Deleted"];
const STEP = 100;

export function SandboxesPage() {
  const [view, setView] = useState("All");
  const [query, setQuery] = useState("");
  const [most, setMost] = useState(STEP);
  const states = view === "All" ? [] : [`SANDBOX_STATE_${view.toUpperCase()}`];
  const live = useLive((signal) => list(v1`/sandboxes`, "sandboxes", { states }, signal), [view]);

  function draw({ items, more }) {
    const found = items.filter((sandbox) => matches(sandbox, query));
    if (!items.length && view === "All") {
      return empty("No sandboxes yet", ["Make one here, or with ", code("caisson create"), "."]);
    }
    if (!found.length) return empty("No sandbox matches");
    const headings = ["Sandbox", "State", "Template", "Scope", "Labels", "Created", "_Actions"];
    return [
      grid("Sandboxes", headings, found.slice(0, most).map(row)),
      footnote(
        format.count(found.length, "sandbox", "sandboxes"),
        more && ` among the newest ${format.number(items.length)}`,
        found.length > most && button({ onClick: () => setMost(most + STEP) }, "Show more"),
      ),
    ];
  }

  return [
    h(
      PageHead,
      { title: "Sandboxes", text: "Each is a microVM with a kernel of its own." },
      may("use") &&
        action({
          name: "New sandbox",
          symbol: "plus",
          kind: "primary",
          shortcut: "n",
          run: askCreate,
        }),
    ),
    div(
      { class: "toolbar" },
      searchBox("Filter by id, label, template or scope", query, setQuery),
      segments("State", VIEWS, view, setView),
    ),
    div({ class: "card" }, loaded(live, draw)),
  ];
}

const row = (sandbox) =>
  tr(
    { key: sandbox.id },
    td({ class: "tight" }, sandboxLink(sandbox.id)),
    td(stateBadge(sandbox)),
    td(
      div({ class: "clipped" }, sandbox.template),
      div({ class: "aside tight" }, format.shape(sandbox.shape)),
    ),
    td(mono(format.scope(sandbox.scope))),
    td(chips(labelsOf(sandbox).slice(0, 4), "")),
    td({ class: "tight" }, muted(when(sandbox.create_time))),
    td(actions(lifecycleActions(sandbox, { compact: true }))),
  );
