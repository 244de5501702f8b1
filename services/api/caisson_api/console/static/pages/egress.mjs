// What sandboxes tried to reach, as it happens, and the hosts that one click can allow.

import { useEffect, useRef, useState } from "hooks";
import { allowRefused, askAllow, changePolicy, disallow, explain } from "../actions/policy.mjs";
import { list, stream, v1 } from "../api/calls.mjs";
import { inView, useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { describeRule, lists, MAX_REFUSALS, withRefusals } from "../logic/refusals.mjs";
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
import { h, tags } from "../ui/tags.mjs";

const { div, li, span, td, tr, ul } = tags;
const KEPT_RECORDS = 1000;
const MOST_ROWS = 200;
const CEILING_MILLISECONDS = 30_000;

/** `{records, refusals}`, with the newest record first. It polls, to hold no connection. */
function useTraffic(sandboxId) {
  const known = useRef({ records: [], refusals: [] });
  async function load(signal) {
    const query = { sandbox_id: sandboxId, after: known.current.cursor, last: KEPT_RECORDS };
    for await (const { records, cursor } of stream("GET", v1`/audit`, { query, signal })) {
      const fresh = records.filter(({ kind }) => kind !== "AUDIT_KIND_ADMIN");
      known.current = {
        cursor,
        refusals: withRefusals(known.current.refusals, fresh),
        records: [...fresh.reverse(), ...known.current.records].slice(0, KEPT_RECORDS),
      };
    }
    return known.current;
  }
  return useLive(load, [sandboxId], { every: 1000 });
}

export function EgressPage() {
  const traffic = useTraffic();
  const { data } = useLive((signal) => list(v1`/sandboxes`, "sandboxes", {}, signal), []);
  return [
    h(PageHead, {
      title: "Egress",
      text: "Every name and request that reaches the gateway, live.",
    }),
    refusedCard(traffic, data?.items ?? [], true),
    h(Log, { traffic, named: true }),
  ];
}

export function EgressTab({ sandbox }) {
  const traffic = useTraffic(sandbox.id);
  return [
    div({ class: "columns" }, refusedCard(traffic, [sandbox]), policyCard(sandbox)),
    h(Log, { traffic }),
  ];
}

export const RefusedHosts = ({ sandbox }) => refusedCard(useTraffic(sandbox.id), [sandbox]);

const changeable = (sandbox) => sandbox && may("use") && sandbox.state !== "SANDBOX_STATE_DELETED";

function refusedCard(traffic, sandboxes, named) {
  const byId = new Map(sandboxes.map((sandbox) => [sandbox.id, sandbox]));
  const draw = ({ refusals }) => h(Refusals, { refusals, byId, named });
  return card("Refused hosts", null, loaded(traffic, draw));
}

function Refusals({ refusals, byId, named }) {
  if (!refusals.length)
    return empty("Nothing refused", "A host shows up here when the policy stops it.");
  const entry = (refusal) =>
    h(Refusal, { key: refusal.key, refusal, sandbox: byId.get(refusal.sandboxId), named });
  return [
    ul({ class: "rows refusals" }, refusals.map(entry)),
    refusals.length >= MAX_REFUSALS && footnote("The list is full. Reload for the latest."),
  ];
}

function Refusal({ refusal, sandbox, named }) {
  const { sandboxId, rule } = refusal;
  const listed = lists(sandbox?.policy, rule);
  // Undo is only for a rule that this row added, never for one that the operator wrote.
  const [added, setAdded] = useState(false);
  useEffect(() => {
    if (!listed) setAdded(false);
  }, [listed]);
  async function allow() {
    if (await allowRefused(refusal)) setAdded(true);
    return `${sandboxId} may now reach ${rule}`;
  }
  const button = listed
    ? added && { name: "Undo", run: () => disallow(sandboxId, rule) }
    : { name: "Allow", kind: "primary", run: allow };
  return li(
    { "data-row": true },
    div(
      div({ class: "mono host" }, rule),
      div(
        { class: "aside" },
        named && [sandboxLink(sandboxId, "egress"), " · "],
        listed ? h(Verdict, { refusal, sandbox }) : timesRefused(refusal),
      ),
    ),
    changeable(sandbox) && button && action({ ...button, about: rule }),
  );
}

const timesRefused = ({ times }) => `Refused ${format.count(times, "time")}`;

/** An allow rule is not the last word, so the api is asked about the latest refused request. */
function Verdict({ refusal, sandbox }) {
  const { data } = useLive(
    (signal) => explain(refusal, sandbox, signal),
    [refusal.url, refusal.method, sandbox.policy],
    // A ceiling changes with no event, and inputs cover the rest.
    { every: CEILING_MILLISECONDS, on: inView },
  );
  if (!data) return timesRefused(refusal);
  return data.allowed
    ? span({ class: "good" }, "Now allowed")
    : span({ class: "bad", title: data.reason }, `Still refused. ${data.reason}`);
}

function policyCard(sandbox) {
  const { id, policy } = sandbox;
  const remove = (side, rule) =>
    changePolicy(id, ({ policy }) => ({
      ...policy,
      [side]: policy[side].filter((each) => describeRule(each) !== describeRule(rule)),
    }));
  const entries = ["allow", "deny"].flatMap((side) =>
    (policy?.[side] ?? []).map((rule) =>
      li(
        { "data-row": true },
        badge(side === "allow" ? "allowed" : "denied"),
        div({ class: "mono host" }, describeRule(rule)),
        changeable(sandbox) &&
          action({
            name: "Remove",
            about: `${side} rule ${describeRule(rule)}`,
            symbol: "close",
            compact: true,
            run: () => remove(side, rule),
          }),
      ),
    ),
  );
  return card(
    "Policy",
    changeable(sandbox) && action({ name: "Add a host", symbol: "plus", run: () => askAllow(id) }),
    entries.length ? ul({ class: "rows" }, entries) : !policy?.open && empty("No network"),
    policy?.open && footnote("This policy is open: it allows all that it does not deny."),
  );
}

function target({ kind, protocol, host, port, path, count }) {
  if (kind === "AUDIT_KIND_DROPPED") return `${format.number(count)} dropped`;
  const usual = !port || { https: 443, http: 80 }[protocol] === port;
  return `${protocol && `${protocol}://`}${host}${usual ? "" : `:${port}`}${path}`;
}

function Log({ traffic, named }) {
  const [query, setQuery] = useState("");
  const [view, setView] = useState("All");
  const [held, setHeld] = useState();
  const wanted = (record) =>
    (view === "All" || (record.outcome === "AUDIT_OUTCOME_ALLOWED") === (view === "Allowed")) &&
    [target(record), record.sandbox_id, ...record.secrets]
      .join(" ")
      .toLowerCase()
      .includes(query.toLowerCase());
  const row = (record) =>
    tr(
      { key: record.sequence },
      td({ class: "tight muted" }, format.clock(record.time)),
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
      td({ class: "elastic muted", title: record.reason }, record.rule || record.reason),
    );
  const draw = ({ records }) => {
    const found = (held ?? records).filter(wanted);
    if (!found.length) return empty(records.length ? "No record matches" : "No traffic yet");
    const headings = ["Time", "Outcome", named && "Sandbox", "Method", "Target", "Secrets", "Why"];
    return grid("Traffic", headings.filter(Boolean), found.slice(0, MOST_ROWS).map(row));
  };
  return [
    div(
      { class: "toolbar" },
      searchBox("Filter by host, path or secret", query, setQuery),
      segments("Outcome", ["All", "Allowed", "Refused"], view, setView),
      action({
        name: held ? "Follow" : "Hold",
        symbol: held ? "play" : "pause",
        run: () => setHeld(held ? undefined : traffic.data?.records),
      }),
    ),
    div({ class: "card" }, loaded(traffic, draw)),
  ];
}
