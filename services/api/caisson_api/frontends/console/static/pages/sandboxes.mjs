import { useState } from "hooks";
import { askCreate } from "../actions/create.mjs";
import { lifecycleActions } from "../actions/lifecycle.mjs";
import { list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { labelsFor, matches } from "../logic/search.mjs";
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
import { useQuery } from "../ui/route.mjs";
import { h, tags } from "../ui/tags.mjs";

const { button, code, div, td, tr } = tags;
const VIEWS = ["All", "Running", "Paused", "Suspended", "Lost", "Deleted"];
const STEP = 100;
const MOST_LABELS = 4;

export function SandboxesPage() {
  const [view, setView] = useQuery("state", "All");
  const [query, setQuery] = useQuery("filter");
  const [most, setMost] = useState(STEP);
  const states = view === "All" ? [] : [`SANDBOX_STATE_${view.toUpperCase()}`];
  const live = useLive((signal) => list(v1`/sandboxes`, "sandboxes", { states }, signal), [view]);

  function draw({ items, more }) {
    const found = items.filter((sandbox) => matches(sandbox, query));
    if (!items.length && view === "All") {
      return empty("No sandboxes yet", ["Make one here, or with ", code("caisson create"), "."]);
    }
    if (!found.length)
      return empty("No sandbox matches", more && "Only the newest 1,000 were read.");
    const headings = ["Sandbox", "State", "Template", "Scope", "Labels", "Created", "_Actions"];
    const rows = found.slice(0, most).map((sandbox) => row(sandbox, query));
    return [
      grid("Sandboxes", headings, rows),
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
      searchBox("Filter by id, template, scope or name=value", query, setQuery),
      segments("State", VIEWS, view, setView),
    ),
    div({ class: "card" }, loaded(live, draw)),
  ];
}

const some = (labels) => [
  chips(labels.slice(0, MOST_LABELS), ""),
  labels.length > MOST_LABELS && muted(` +${labels.length - MOST_LABELS}`),
];

const row = (sandbox, query) =>
  tr(
    { key: sandbox.id },
    td({ class: "tight" }, sandboxLink(sandbox.id)),
    td(stateBadge(sandbox)),
    td(
      div({ class: "clipped" }, sandbox.template_name),
      div({ class: "aside tight" }, format.shape(sandbox.shape)),
    ),
    td(mono(format.scope(sandbox.scope))),
    td(some(labelsFor(sandbox, query))),
    td({ class: "tight" }, muted(when(sandbox.create_time))),
    td(actions(lifecycleActions(sandbox, { compact: true }))),
  );
