// Changes to a sandbox's policy. The API replaces a policy whole, so each reads it afresh.

import { call, get, v1 } from "../api/calls.mjs";
import { describeRule, withHost, withoutHost } from "../logic/refusals.mjs";
import { words } from "../logic/text.mjs";
import { ask, field, sideBySide } from "../ui/dialog.mjs";

let queue = Promise.resolve();

/** One at a time, or the second of two quick clicks would undo the first. */
function changePolicy(id, change) {
  const path = v1`/sandboxes/${id}`;
  const done = queue.then(async () => {
    const policy = await change((await get(path)).sandbox);
    await call("PATCH", path, { body: { policy } });
  });
  queue = done.catch(() => {});
  return done;
}

/** `{allowed, reason}` for a refused request under this policy and the scope's ceilings. */
export const explain = ({ url, method, secrets }, { policy, scope }, signal) =>
  call("POST", v1`/policy/explain`, { body: { url, method, secrets, policy, scope }, signal });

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

const SIDES = [
  ["allow", "Allow"],
  ["deny", "Deny"],
];

export const askRule = (id, host) =>
  ask({
    title: `Add a rule to ${id}`,
    body: [
      field("host", "Host", {
        required: true,
        value: host,
        hint: "api.example.com, *.example.com, tcp://db.example.com, or a profile such as pypi.",
      }),
      sideBySide(
        field("port", "Port", { type: "number", min: 1, max: 65535, placeholder: "The usual" }),
        field("side", "Effect", { options: SIDES }),
      ),
      sideBySide(
        field("methods", "Methods", { placeholder: "All" }),
        field("paths", "Path prefixes", { placeholder: "All" }),
      ),
    ],
    verb: "Add",
    submit({ side, host, port, methods, paths }) {
      const rule = {
        host: port ? `${host.trim().replace(/\/$/, "")}:${port}` : host.trim(),
        methods: words(methods),
        paths: words(paths),
      };
      return changePolicy(id, ({ policy }) => ({
        ...policy,
        [side]: [...(policy?.[side] ?? []), rule],
      }));
    },
  });

export async function removeRule(id, side, rule) {
  await changePolicy(id, ({ policy }) => ({
    ...policy,
    [side]: policy[side].filter((each) => describeRule(each) !== describeRule(rule)),
  }));
  return `Removed the ${side} rule ${describeRule(rule)}`;
}
