// What sandboxes tried to reach, as it happens, and their policies.

import { useState } from "hooks";
import { askRule, removeRule } from "../actions/policy.mjs";
import { useTraffic } from "../api/audit.mjs";
import { list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import * as format from "../logic/format.mjs";
import { describeRule } from "../logic/refusals.mjs";
import {
  action,
  badge,
  card,
  chips,
  empty,
  footnote,
  grid,
  loaded,
  PageHead,
  sandboxLink,
  searchBox,
  segments,
} from "../ui/parts.mjs";
import { stableRows } from "../ui/pointer.mjs";
import { useQuery } from "../ui/route.mjs";
import { h, tags } from "../ui/tags.mjs";
import { changeable, RefusedHosts } from "./refusals.mjs";

const { button, div, li, td, tr } = tags;
const STEP = 200;
const OUTCOMES = {
  All: [],
  Allowed: ["ALLOWED"],
  Refused: ["DENIED", "LIMITED", "BLOCKED", "FAILED"],
};

const useSearch = () => useQuery("filter")[0].trim();

export function EgressPage() {
  const { data } = useLive((signal) => list(v1`/sandboxes`, "sandboxes", {}, signal), []);
  return [
    h(PageHead, {
      title: "Egress",
      text: "Every name and request that reaches the gateway, live.",
    }),
    h(RefusedHosts, { sandboxes: data?.items ?? [], text: useSearch() }),
    h(Log),
  ];
}

export const EgressTab = ({ sandbox }) => [
  div({ class: "columns" }, h(RefusedHosts, { sandbox, text: useSearch() }), policyCard(sandbox)),
  h(Log, { sandboxId: sandbox.id }),
];

function policyCard(sandbox) {
  const { id, policy } = sandbox;
  const entries = ["allow", "deny"].flatMap((side) =>
    (policy?.[side] ?? []).map((rule) =>
      li(
        { key: `${side} ${describeRule(rule)}`, "data-row": true },
        badge(side === "allow" ? "allowed" : "denied"),
        div({ class: "mono host" }, describeRule(rule)),
        changeable(sandbox) &&
          action({
            name: "Remove",
            about: `${side} rule ${describeRule(rule)}`,
            symbol: "close",
            compact: true,
            run: () => removeRule(id, side, rule),
          }),
      ),
    ),
  );
  return card(
    "Policy",
    changeable(sandbox) && action({ name: "Add a rule", symbol: "plus", run: () => askRule(id) }),
    entries.length
      ? stableRows("ul", { class: "rows" }, entries)
      : !policy?.open && empty("No network"),
    policy?.open && footnote("This policy is open: it allows all that it does not deny."),
  );
}

function target({ kind, protocol, host, port, path, count }) {
  if (kind === "AUDIT_KIND_DROPPED") return `${format.number(count)} dropped ${host}`.trim();
  const usual = !port || { https: 443, http: 80 }[protocol] === port;
  return `${protocol && `${protocol}://`}${host}${usual ? "" : `:${port}`}${path}`;
}

/** The rule that let it through says nothing of why it then failed. */
const why = ({ outcome, rule, reason }) =>
  outcome === "AUDIT_OUTCOME_ALLOWED" ? rule || reason : reason || rule;

function merge(known, found, most) {
  // With more that is new than was read, the older records would follow a gap.
  if (!known || found.more) return found;
  const records = [...found.records, ...known.records];
  return { records: records.slice(0, most), more: known.more || records.length > most };
}

function Log({ sandboxId }) {
  const [query, setQuery] = useQuery("filter");
  const [view, setView] = useQuery("outcome", "All");
  const outcomes = Object.hasOwn(OUTCOMES, view) ? OUTCOMES[view] : [];
  const asked = {
    sandbox_id: sandboxId,
    text: query.trim(),
    outcomes: outcomes.map((outcome) => `AUDIT_OUTCOME_${outcome}`),
  };
  const traffic = useTraffic(asked, STEP, merge);
  const [held, setHeld] = useState();
  const thenFollow = (change) => (value) => {
    setHeld(undefined);
    change(value);
  };
  const named = !sandboxId;
  const row = (record) =>
    tr(
      { key: record.sequence },
      td({ class: "tight muted" }, format.dateAndClock(record.time)),
      td(badge(format.choice(record.outcome))),
      named &&
        td({ class: "tight" }, record.sandbox_id && sandboxLink(record.sandbox_id, "egress")),
      td(
        div(
          { class: "mono clipped method muted" },
          record.method || (record.kind === "AUDIT_KIND_DNS" ? "DNS" : ""),
        ),
      ),
      td({ class: "elastic mono", title: target(record) }, target(record)),
      td(chips(record.secrets, "")),
      td({ class: "elastic why muted", title: record.rule }, why(record)),
    );

  function draw(latest) {
    const { records, more } = held ?? latest;
    const further = (name) => button({ onClick: thenFollow(traffic.further) }, name);
    if (!records.length) {
      if (more) return empty("None among the newest records", "", further("Search further back"));
      return empty(asked.text || outcomes.length ? "No record matches" : "No traffic yet");
    }
    const headings = ["Time", "Outcome", named && "Sandbox", "Method", "Target", "Secrets", "Why"];
    return [
      grid("Traffic", headings.filter(Boolean), records.map(row)),
      more &&
        footnote(`The newest ${format.count(records.length, "record")}.`, further("Show more")),
    ];
  }
  return [
    div(
      { class: "toolbar" },
      searchBox("Search by host, path, secret or reason", query, thenFollow(setQuery)),
      segments("Outcome", Object.keys(OUTCOMES), view, thenFollow(setView)),
      action({
        name: held ? "Follow" : "Hold",
        symbol: held ? "play" : "pause",
        run: () => setHeld(held ? undefined : traffic.data),
      }),
    ),
    div({ class: "card" }, loaded(traffic, draw)),
  ];
}
