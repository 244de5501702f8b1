// The hosts that sandboxes were refused, which one click can allow.

import { useEffect, useRef, useState } from "hooks";
import { allowRefused, askRule, disallow, explain } from "../actions/policy.mjs";
import { useTraffic } from "../api/audit.mjs";
import { inView, useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { lists, MAX_REFUSALS, requestOf, whyRefused, withRefusals } from "../logic/refusals.mjs";
import { action, card, empty, footnote, loaded, sandboxLink } from "../ui/parts.mjs";
import { h, tags } from "../ui/tags.mjs";

const { button, div, li, span, ul } = tags;
const CEILING_MILLISECONDS = 30_000;
// About as many as show without scrolling.
const FEW = 4;

export const changeable = (sandbox) =>
  sandbox && may("use") && sandbox.state !== "SANDBOX_STATE_DELETED";

function merge(known, { records, more }) {
  const refusals = withRefusals(known?.refusals ?? [], records);
  return { refusals, sorted: known?.sorted ?? refusals.length, more: known?.more || more };
}

/** Those of one `sandbox`, or of all `sandboxes`. With `text`, only those that match it. */
export function RefusedHosts({ sandbox, sandboxes = [sandbox], text }) {
  const query = { sandbox_id: sandbox?.id, text, outcomes: "AUDIT_OUTCOME_DENIED" };
  const traffic = useTraffic(query, MAX_REFUSALS, merge);
  const byId = new Map(sandboxes.map((each) => [each.id, each]));
  const entry = (refusal) =>
    h(Refusal, {
      key: refusal.key,
      refusal,
      sandbox: byId.get(refusal.sandboxId),
      named: !sandbox,
    });

  function draw({ refusals, sorted, more }) {
    const older = more && "Older records are left out. Search the log to find them.";
    if (!refusals.length) {
      if (more) return empty("None among the newest records", older);
      if (text) return empty("No refused host matches");
      return empty("Nothing refused", "A host shows up here when the policy stops it.");
    }
    const later = refusals.length > FEW && refusals.length - sorted;
    const note =
      refusals.length >= MAX_REFUSALS
        ? "The list is full."
        : later > 0 && `${format.number(later)} newer at the end.`;
    return [
      ul({ class: "rows refusals" }, refusals.map(entry)),
      note && footnote(note, button({ onClick: traffic.restart }, "Newest first")),
      older && footnote(older),
    ];
  }
  return card("Refused hosts", null, loaded(traffic, draw));
}

function useOnScreen(element) {
  const [onScreen, setOnScreen] = useState(false);
  useEffect(() => {
    const observer = new IntersectionObserver((seen) => setOnScreen(seen.at(-1).isIntersecting));
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return onScreen;
}

/** What the api says of the latest refused request now. Each row costs a call, so few ask. */
function useVerdict(refusal, sandbox, wanted) {
  const policy = sandbox?.policy;
  const secrets = refusal.record.secrets.filter((name) => sandbox?.secrets.includes(name));
  const request = { ...requestOf(refusal, policy), secrets };
  const asks = wanted && Boolean(policy?.allow.length || policy?.open);
  // A ceiling changes with no event, and the inputs cover the rest.
  return useLive((signal) => asks && explain(request, sandbox, signal), [asks, request, policy], {
    every: CEILING_MILLISECONDS,
    on: inView,
  }).data;
}

function Refusal({ refusal, sandbox, named }) {
  const { sandboxId, rule, times, lookup } = refusal;
  const element = useRef(null);
  const verdict = useVerdict(refusal, sandbox, useOnScreen(element));
  const listed = lists(sandbox?.policy, rule);
  // Undo is only for a rule that this row added, never for one that the operator wrote.
  const [added, setAdded] = useState(false);
  useEffect(() => {
    if (!listed) setAdded(false);
  }, [listed]);

  async function allow() {
    if (await allowRefused(refusal)) setAdded(true);
    return `${sandboxId} may now reach ${rule}${lookup ? " on ports 80 and 443" : ""}`;
  }

  function status() {
    if (!verdict || !(verdict.allowed || listed)) {
      return `${lookup ? "Lookup refused" : "Refused"} ${format.count(times, "time")}`;
    }
    const why = verdict.allowed ? whyRefused(refusal, sandbox.policy, verdict) : verdict.reason;
    return why
      ? span({ class: "bad", title: why }, `Still refused. ${why}`)
      : span({ class: "good" }, "Now allowed");
  }

  const about = rule;
  const buttons = () =>
    listed || verdict?.allowed
      ? added && action({ slot: "main", name: "Undo", about, run: () => disallow(sandboxId, rule) })
      : [
          action({
            slot: "options",
            name: "Choose a port or paths",
            about,
            symbol: "edit",
            compact: true,
            run: () => askRule(sandboxId, rule),
          }),
          action({ slot: "main", name: "Allow", about, kind: "primary", run: allow }),
        ];
  return li(
    { ref: element, "data-row": true },
    div(
      div({ class: "mono host" }, rule),
      div({ class: "aside" }, named && [sandboxLink(sandboxId, "egress"), " · "], status()),
    ),
    changeable(sandbox) && [buttons()].flat(),
  );
}
