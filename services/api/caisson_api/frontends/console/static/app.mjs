// The frame around every page.

import { useErrorBoundary, useLayoutEffect, useRef } from "hooks";
import { reachable } from "./api/calls.mjs";
import { useEvents } from "./api/live.mjs";
import { session, signOut } from "./api/session.mjs";
import { EgressPage } from "./pages/egress.mjs";
import { SandboxPage } from "./pages/sandbox.mjs";
import { SandboxesPage } from "./pages/sandboxes.mjs";
import { SecretsPage } from "./pages/secrets.mjs";
import { SignInPage } from "./pages/sign_in.mjs";
import { SnapshotsPage } from "./pages/snapshots.mjs";
import { TemplatesPage } from "./pages/templates.mjs";
import { WorkersPage } from "./pages/workers.mjs";
import { Dialogs, dropDialog } from "./ui/dialog.mjs";
import { icon } from "./ui/icons.mjs";
import { onKeyDown, showKeys } from "./ui/keys.mjs";
import { cancelAll, dismissAll, Notices } from "./ui/notices.mjs";
import { banner, empty, mono } from "./ui/parts.mjs";
import { route } from "./ui/route.mjs";
import { useObserved } from "./ui/observable.mjs";
import { h, tags } from "./ui/tags.mjs";
import { nextTheme, theme } from "./ui/theme.mjs";

const { a, aside, button, div, img, main, nav, p, span } = tags;
const SECTIONS = [
  { path: "sandboxes", name: "Sandboxes", symbol: "box", key: "s", page: SandboxesPage },
  { path: "snapshots", name: "Snapshots", symbol: "fork", key: "n", page: SnapshotsPage },
  { path: "egress", name: "Egress", symbol: "globe", key: "e", page: EgressPage },
  { path: "secrets", name: "Secrets", symbol: "key", key: "k", page: SecretsPage },
  { path: "templates", name: "Templates", symbol: "layers", key: "t", page: TemplatesPage },
  { path: "workers", name: "Workers", symbol: "server", key: "w", page: WorkersPage },
];

export function App() {
  const { caller, waiting, problem } = useObserved(session);
  return caller ? h(Console, { caller }) : h(SignInPage, { waiting, problem });
}

function Console({ caller }) {
  const { parts, query } = useObserved(route);
  const [path = "sandboxes", id, tab] = parts;
  const content = useRef(null);
  const focusContent = () => content.current.focus();
  useEvents();
  useLayoutEffect(() => {
    addEventListener("keydown", onKeyDown);
    return () => {
      removeEventListener("keydown", onKeyDown);
      dropDialog();
      cancelAll();
      dismissAll();
    };
  }, []);
  useLayoutEffect(() => {
    focusContent();
    scrollTo(0, 0);
  }, [path, id]);
  return div(
    { class: "console" },
    button({ class: "skip", onClick: focusContent }, "Skip to the content"),
    h(Sidebar, { caller, path }),
    main(
      { ref: content, tabIndex: -1 },
      !useObserved(reachable) && banner("bad", "Cannot reach Caisson. Trying again…"),
      h(Page, { key: `${path}/${id}`, path, id, tab, query }),
    ),
    h(Dialogs),
    h(Notices),
  );
}

function Page({ path, id, tab, query }) {
  // Preact calls this as a method of its own object, on which `reportError` would throw.
  const [error] = useErrorBoundary((thrown) => reportError(thrown));
  if (error) return banner("bad", `This page failed: ${error.message}. Reload to try again.`);
  if (path === "sandboxes" && id) return h(SandboxPage, { id, tab, query });
  const section = SECTIONS.find((each) => each.path === path);
  return section
    ? h(section.page)
    : empty("There is no such page", "", a({ href: "#/" }, "Sandboxes"));
}

function Sidebar({ caller, path }) {
  const tool = (symbol, name, onClick, shortcut) =>
    button({ class: "quiet", onClick, "aria-keyshortcuts": shortcut }, icon(symbol), span(name));
  return aside(
    { class: "sidebar" },
    a({ class: "brand", href: "#/" }, img({ src: "icon.svg", alt: "" }), "Caisson"),
    nav(
      { "aria-label": "Sections" },
      SECTIONS.map((each) =>
        a(
          {
            href: `#/${each.path}`,
            "aria-current": each.path === path ? "page" : null,
            "data-go": each.key,
          },
          icon(each.symbol),
          each.name,
        ),
      ),
    ),
    div(
      { class: "tools" },
      tool("theme", `Theme: ${useObserved(theme)}`, nextTheme),
      tool("keyboard", "Shortcuts", showKeys, "?"),
      tool("leave", "Sign out", signOut),
      p(
        { class: "muted", title: `Key ${caller.key_id}` },
        `Role ${caller.role.replace("ROLE_", "").toLowerCase()}, `,
        caller.scope ? mono(caller.scope) : "all scopes",
      ),
    ),
  );
}
