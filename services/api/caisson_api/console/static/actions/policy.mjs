// Changes to a sandbox's policy. The API replaces a policy whole, so each reads it afresh.

import { call, get, v1 } from "../api/calls.mjs";
import { withHost, withoutHost } from "../logic/refusals.mjs";
import { ask, field } from "../ui/dialog.mjs";

let turn = Promise.resolve();

/** One at a time, or the second of two quick clicks would undo the first. */
export function changePolicy(id, change) {
  const path = v1`/sandboxes/${id}`;
  const done = turn.then(async () => {
    const policy = await change((await get(path)).sandbox);
    await call("PATCH", path, { body: { policy } });
  });
  turn = done.catch(() => {});
  return done;
}

/** `{allowed, reason}` for a refused request under this policy and the scope's ceilings. */
export const explain = ({ url, method }, { policy, scope }, signal) =>
  call("POST", v1`/policy/explain`, { body: { url, method, policy, scope }, signal });

/**
 * True if it added the rule, and false if that was there. Changes nothing if a deny rule or a
 * ceiling would still refuse the request.
 */
export async function allowRefused(refusal) {
  const { sandboxId, rule } = refusal;
  let added;
  await changePolicy(sandboxId, async ({ policy: before, scope }) => {
    const policy = withHost(before, rule);
    const verdict = await explain(refusal, { policy, scope });
    if (!verdict.allowed) throw new Error(`Allowing ${rule} would not help. ${verdict.reason}`);
    added = policy !== before;
    return policy;
  });
  return added;
}

export async function disallow(id, host) {
  await changePolicy(id, ({ policy }) => withoutHost(policy, host));
  return `Removed the rule for ${host}`;
}

export const askAllow = (id) =>
  ask({
    title: "Allow a host",
    body: field("host", "Host", {
      required: true,
      hint: "api.example.com, *.example.com, tcp://db.example.com:5432, or a profile such as pypi.",
    }),
    verb: "Allow",
    submit: ({ host }) => changePolicy(id, ({ policy }) => withHost(policy, host.trim())),
  });
