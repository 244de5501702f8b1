// Starting a sandbox, and preparing the template that it needs.

import { call, get, list, stream, v1 } from "../api/calls.mjs";
import * as format from "../logic/format.mjs";
import { words } from "../logic/text.mjs";
import { ask, field, sideBySide } from "../ui/dialog.mjs";
import { sandboxHref, stillHere } from "../ui/route.mjs";

export const shapeFields = () =>
  sideBySide(
    field("cpus", "CPUs", { type: "number", min: 1, placeholder: "Default" }),
    field("memory", "Memory in MiB", { type: "number", min: 128, placeholder: "Default" }),
  );

export const shapeOf = (form) => ({ cpus: Number(form.cpus), memory_mib: Number(form.memory) });

export async function prepare(template, shape, report) {
  const lines = stream("POST", v1`/templates/${template}/prepare`, { body: { shape } });
  for await (const { progress } of lines) report(progress);
}

function labelsFrom(text) {
  const pairs = words(text).map((word) => {
    const [, name, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
    if (!name) throw new Error(`Write the label “${word}” as name=value.`);
    return [name, value];
  });
  return Object.fromEntries(pairs);
}

/** `waiting` has the keys that found their template unprepared. A repeat must be the same request. */
async function create(values, report, key, waiting) {
  const body = {
    template: values.template,
    shape: shapeOf(values),
    policy: { allow: words(values.allow).map((host) => ({ host })) },
    secrets: words(values.secrets),
    labels: labelsFrom(values.labels),
    scope: values.scope.trim(),
    idempotency_key: key,
  };
  if (!waiting.has(key)) {
    try {
      return await call("POST", v1`/sandboxes`, { body: { ...body, require_prepared: true } });
    } catch (error) {
      if (error.reason !== "TEMPLATE_NOT_READY") throw error;
    }
    waiting.add(key);
  }
  report("Preparing the template for this shape, which happens once.");
  await prepare(body.template, body.shape, report);
  return call("POST", v1`/sandboxes`, { body });
}

/** Scopes can use the same name. */
export const templateTitle = ({ id, name, scope }, suffix = "") =>
  id ? `${name}${suffix} in ${format.scope(scope)}` : name;

/** For each of its tags, `default` first: what to call it in the API, and to people. */
export function templateChoices(template) {
  if (!template.id) return [[template.name, template.name]];
  const suffixes = template.tags.map(({ name }) => (name === "default" ? "" : `:${name}`));
  return suffixes.sort().map((suffix) => [template.id + suffix, templateTitle(template, suffix)]);
}

/** `source` is a template or a snapshot. `text` names it, unless it is a listed template. */
export async function askCreate(source = "base", text = source) {
  const wanted = stillHere();
  const [{ templates }, secrets] = await Promise.all([
    get(v1`/templates`),
    list(v1`/secrets`, "secrets"),
  ]);
  if (!wanted()) return;
  const waiting = new Set();
  const sources = [...new Map([[source, text], ...templates.flatMap(templateChoices)])];
  const names = [...new Set(secrets.items.map(({ name }) => name))];
  ask({
    title: "New sandbox",
    body: [
      field("template", "Template", { options: sources, value: source }),
      shapeFields(),
      field("allow", "Allowed hosts", {
        placeholder: "pypi api.example.com",
        hint: "Hosts, or profiles such as pypi, npm, apt and github. With none, it has no network.",
      }),
      field("secrets", "Secrets", {
        hint: names.length ? `For example: ${names.slice(0, 6).join(", ")}` : "None is stored yet.",
      }),
      sideBySide(
        field("labels", "Labels", { placeholder: "name=value" }),
        field("scope", "Scope", { placeholder: "Your key's own" }),
      ),
    ],
    verb: "Create",
    async submit(values, report, key) {
      const { id } = (await create(values, report, key, waiting)).sandbox;
      const next = { name: "Open its terminal", href: sandboxHref(id, "terminal") };
      return { text: `Created ${id}.`, next };
    },
  });
}
