// One sandbox: its head, and the tab that is open.

import { useRef } from "hooks";
import { lifecycleActions } from "../actions/lifecycle.mjs";
import { get, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { actions, banner, empty, loaded, stateBadge, when } from "../ui/parts.mjs";
import { sandboxHref, useTitle } from "../ui/route.mjs";
import { h, tags } from "../ui/tags.mjs";
import { EgressTab } from "./egress.mjs";
import { FilesTab } from "./files.mjs";
import { OverviewTab } from "./overview.mjs";
import { LineageTab } from "./snapshots.mjs";
import { TerminalTab } from "./terminal.mjs";

const { a, abbr, div, h1, header, nav, p } = tags;
const TABS = [
  ["", "Overview"],
  ["terminal", "Terminal"],
  ["files", "Files"],
  ["egress", "Egress"],
  ["snapshots", "Snapshots"],
];
const EMULATED = "It runs under software emulation, which is no security boundary.";

export function SandboxPage({ id, tab = "", query }) {
  const live = useLive((signal) => get(v1`/sandboxes/${id}`, {}, signal), [id]);
  const terminalOpened = useRef(false);
  terminalOpened.current ||= tab === "terminal" && may("use");
  useTitle(id);
  return loaded(live, ({ sandbox }) => [
    head(sandbox),
    sandbox.state_reason && banner("warn", sandbox.state_reason),
    nav(
      { class: "tabs", "aria-label": "Sandbox" },
      TABS.map(([path, name], place) =>
        a(
          {
            href: sandboxHref(id, path),
            "aria-current": path === tab ? "page" : null,
            "aria-keyshortcuts": place + 1,
          },
          name,
        ),
      ),
    ),
    // It stays, hidden, so that its screen is as it was left.
    terminalOpened.current &&
      h(TerminalTab, { key: "terminal", sandbox, shown: tab === "terminal" }),
    content(sandbox, tab, query),
  ]);
}

function content(sandbox, tab, query) {
  if (["terminal", "files"].includes(tab) && !may("use")) {
    return empty("This key can only read", "Terminals and files need a key with the role use.");
  }
  if (tab === "terminal") return null;
  if (tab === "files") return h(FilesTab, { sandbox, path: query.get("path") || "." });
  if (tab === "egress") return h(EgressTab, { sandbox });
  return h(tab === "snapshots" ? LineageTab : OverviewTab, { sandbox });
}

const head = (sandbox) =>
  header(
    { class: "page-head" },
    div(
      div({ class: "title" }, h1({ class: "mono" }, sandbox.id), stateBadge(sandbox)),
      p(
        { class: "muted" },
        `${sandbox.template_name} · ${format.shape(sandbox.shape)} · created `,
        when(sandbox.create_time),
        sandbox.emulated && [" · ", abbr({ title: EMULATED }, "emulated")],
      ),
    ),
    actions(lifecycleActions(sandbox)),
  );
