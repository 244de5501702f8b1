// The pieces that pages are made of.

import { useState } from "hooks";
import * as format from "../logic/format.mjs";
import { icon } from "./icons.mjs";
import { attempt } from "./notices.mjs";
import { stableRows } from "./pointer.mjs";
import { sandboxHref, useTitle } from "./route.mjs";
import { h, tags } from "./tags.mjs";

const { a, button, dd, div, dl, dt, h1, h2, header, input, p, section, span, strong } = tags;
const { table, th, thead, time, tr } = tags;

const TONES = Object.entries({
  good: ["running", "allowed", "online", "active", "ready"],
  warn: ["paused", "limited", "failed", "draining", "emulated", "waiting", "recovering", "held"],
  bad: ["lost", "denied", "blocked", "offline", "unhealthy", "spent", "build failed"],
  info: ["starting", "suspended", "preempted", "building"],
});
const toneOf = (word) => TONES.find(([, words]) => words.includes(word))?.[0] ?? "";

export const badge = (word, title) => span({ class: `badge ${toneOf(word)}`, title }, word);

// Each of these says more than the state does.
const CONDITIONS = Object.entries({
  waits_for_store: "waiting",
  recovering: "recovering",
  held: "held",
  preempted: "preempted",
});

export const stateBadge = (sandbox) =>
  badge(
    CONDITIONS.find(([field]) => sandbox[field])?.[1] ?? format.choice(sandbox.state),
    sandbox.state_reason,
  );

export const mono = (text) => span({ class: "mono" }, text);

export const muted = (...content) => span({ class: "muted" }, ...content);

export const chips = (texts, none = muted("None")) =>
  texts.length
    ? span(
        { class: "chips" },
        texts.map((text) => span({ class: "chip", title: text }, text)),
      )
    : none;

export const sandboxLink = (id, tab) => a({ class: "mono", href: sandboxHref(id, tab) }, id);

export const when = (moment) =>
  moment &&
  time(
    { dateTime: moment, title: new Date(moment).toLocaleString() },
    format.ago(moment, Date.now()),
  );

/** A button that runs `run` once at a time. With `compact`, its name is only its tooltip. */
export const action = (properties) => h(Action, { key: properties.slot, ...properties });

function Action({ name, about, symbol, run, compact, kind = "", shortcut }) {
  const [busy, setBusy] = useState(false);
  async function onClick() {
    if (busy) return;
    setBusy(true);
    await attempt(run);
    setBusy(false);
  }
  return button(
    {
      type: "button",
      class: `${kind} ${compact ? "quiet" : ""}`,
      title: shortcut ? `${name} (${shortcut})` : compact && name,
      "aria-label": about ? `${name} ${about}` : name,
      "aria-busy": busy,
      "aria-keyshortcuts": shortcut,
      onClick,
    },
    symbol && icon(symbol),
    !compact && name,
  );
}

export const actions = (...buttons) => div({ class: "actions" }, ...buttons);

export function PageHead({ title, text, children }) {
  useTitle(title);
  return header(
    { class: "page-head" },
    div(h1(title), p({ class: "muted" }, text)),
    actions(children),
  );
}

export const card = (title, extra, ...content) =>
  section({ class: "card", "aria-label": title }, header(h2(title), extra), ...content);

export const empty = (title, text, ...more) =>
  div({ class: "empty" }, strong(title), text && p({ class: "muted" }, text), ...more);

export const banner = (tone, ...content) =>
  div({ class: `banner ${tone}`, role: tone === "bad" ? "alert" : null }, ...content);

/** Draws what `useLive` gave. The last good data stays up through a failure. */
export const loaded = ({ data, error }, draw) => [
  error && !(data && error.unanswered) && banner("bad", error.message),
  data ? draw(data) : !error && div({ class: "loading", role: "status", "aria-label": "Loading" }),
];

/** A heading that starts with `_` is only for screen readers. Each row needs a key. */
export const grid = (label, headings, rows) =>
  div(
    { class: "scroller" },
    table(
      { "aria-label": label },
      thead(
        tr(
          headings.map((text) =>
            th(text[0] === "_" ? span({ class: "unseen" }, text.slice(1)) : text),
          ),
        ),
      ),
      stableRows("tbody", {}, rows),
    ),
  );

export const facts = (pairs) =>
  dl(
    { class: "facts" },
    pairs
      .filter(([, value]) => value)
      .map(([name, value]) => div({ key: name }, dt(name), dd(value))),
  );

/** Use against a limit, which may be absent. */
export function meter(label, used, limit, write = format.number) {
  if (limit === undefined) return div({ class: "meter" }, span(write(used), muted(" · no limit")));
  const share = Number(limit) ? Math.min(used / limit, 1) : 1;
  const text = `${write(used)} of ${write(limit)}`;
  return div(
    { class: `meter ${share >= 1 ? "bad" : share >= 0.8 ? "warn" : ""}` },
    span(text),
    div(
      {
        role: "meter",
        "aria-label": label,
        "aria-valuenow": Math.round(share * 100),
        "aria-valuetext": text,
      },
      div({ style: { width: `${share * 100}%` } }),
    ),
  );
}

export const searchBox = (label, value, onChange) =>
  input({
    type: "search",
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    spellcheck: false,
    value,
    onInput: (event) => onChange(event.target.value),
  });

export const segments = (label, options, chosen, onChange) =>
  div(
    { class: "segments", role: "group", "aria-label": label },
    options.map((option) =>
      button({ "aria-pressed": option === chosen, onClick: () => onChange(option) }, option),
    ),
  );

export const footnote = (...content) => p({ class: "footnote muted" }, ...content);
