// From refused traffic to the rule that would let it through. The guest chose these hosts.

export const MAX_REFUSALS = 1000;
const NAME = /^[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*$/;
const IPV4 = /^\d{1,3}(\.\d{1,3}){3}$/;
const WEB_PORTS = new Map([
  ["https", 443],
  ["tls", 443],
  ["http", 80],
]);

/** A rule for the record's one host, and a URL that it covers. Null if no rule would help. */
export function suggestRule({ kind, action, outcome, protocol, host, port, method, path, reason }) {
  if (outcome !== "AUDIT_OUTCOME_DENIED" || !NAME.test(host)) return null;
  // A summary of removed records stands for no one request.
  if (action) return null;
  // Without its dot, a host called `github` would stand for that whole profile.
  const name = host.includes(".") ? host : `${host}.`;
  if (kind === "AUDIT_KIND_DNS") {
    const resolversOwn = IPV4.test(host) || host.endsWith(".arpa") || host.startsWith("_");
    if (resolversOwn) return null;
    return { rule: name, url: `https://${name}/`, method: "GET", lookup: true };
  }
  if (!(port > 0)) return null;
  // A connection that was refused before its first byte is known only by its port.
  const web = WEB_PORTS.has(protocol) || port === 80 || port === 443;
  if (IPV4.test(host) || !web || reason.includes(`need the rule tcp://${host}:`)) {
    const rule = `tcp://${name}:${port}`;
    return { rule, url: rule, method: "" };
  }
  const usual = (WEB_PORTS.get(protocol) ?? port) === port;
  const scheme = protocol === "http" || (usual && port === 80) ? "http" : "https";
  return {
    rule: usual ? name : `${name}:${port}`,
    url: `${scheme}://${name}:${port}${path.startsWith("/") ? path : "/"}`,
    method,
  };
}

/**
 * Adds records, newest first, to the refusals so far: one for each sandbox and rule. None moves or
 * leaves, so a guest cannot slip another host under a pointer that is about to click.
 */
export function withRefusals(refusals, records) {
  const all = new Map(refusals.map((refusal) => [refusal.key, refusal]));
  const seen = new Set();
  for (const record of records) {
    const found = suggestRule(record);
    const key = `${record.sandbox_id} ${found?.rule}`;
    if (!found || (!all.has(key) && all.size >= MAX_REFUSALS)) continue;
    const times = (all.get(key)?.times ?? 0) + Math.max(Number(record.count), 1);
    const latest = seen.has(key)
      ? all.get(key)
      : { sandboxId: record.sandbox_id, record, ...found };
    all.set(key, { ...latest, key, times });
    seen.add(key);
  }
  return [...all.values()];
}

/** The request to ask about. A lookup names no port or path, so any rule for its host will do. */
export function requestOf({ lookup, url, method, record }, policy) {
  for (const rule of lookup ? (policy?.allow ?? []) : []) {
    const [, scheme = "https://", host] = rule.host.match(/^(tcp:\/\/)?(.*?)\.?(:\d+)?$/);
    if (host !== record.host) continue;
    const url = scheme + rule.host.replace(scheme, "") + (rule.paths[0] ?? "");
    return { url, method: rule.methods[0] ?? method };
  }
  return { url, method };
}

/** Why a request that the rules allow by name would still be refused, if it would. */
export function whyRefused({ record }, policy, verdict) {
  const revoked = verdict.secrets.find(({ missing }) => missing);
  if (revoked) return `The secret ${revoked.name} was revoked.`;
  // Only the gateway knows which address a name leads to.
  const byAddress = ({ host }) => host === record.rule && /^[\d.]+(\/\d+)?$|:.*:/.test(host);
  return !IPV4.test(record.host) && policy?.deny.some(byAddress) ? record.reason : "";
}

const isWhole = (rule, host) => rule.host === host && !rule.methods?.length && !rule.paths?.length;

/** Whether it has an allow rule for just this host. A deny rule or a ceiling may still refuse it. */
export const lists = (policy, host) => (policy?.allow ?? []).some((rule) => isWhole(rule, host));

export const withHost = (policy, host) =>
  lists(policy, host) ? policy : { ...policy, allow: [...(policy?.allow ?? []), { host }] };

export const withoutHost = (policy, host) => ({
  ...policy,
  allow: (policy?.allow ?? []).filter((rule) => !isWhole(rule, host)),
});

export const describeRule = ({ host, methods, paths }) =>
  [methods.join(","), host, ...paths].filter(Boolean).join(" ");
