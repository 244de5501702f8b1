import { call, list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { words } from "../logic/text.mjs";
import { ask, field, sideBySide } from "../ui/dialog.mjs";
import {
  action,
  actions,
  card,
  chips,
  empty,
  footnote,
  grid,
  loaded,
  meter,
  mono,
  muted,
  PageHead,
  when,
} from "../ui/parts.mjs";
import { h, tags } from "../ui/tags.mjs";

const { div, strong, td, tr } = tags;
const NAME = /^[A-Za-z_]\w{0,127}$/;
const BAD_NAME = "A name has up to 128 letters, digits and '_', and does not start with a digit.";

export function SecretsPage() {
  const secrets = useLive((signal) => list(v1`/secrets`, "secrets", {}, signal), []);
  const scopes = useLive((signal) => list(v1`/scopes`, "scopes", {}, signal), []);
  return [
    h(
      PageHead,
      {
        title: "Secrets",
        text: "The gateway attaches them outside the VM. No one can read one back.",
      },
      may("admin") &&
        action({
          name: "New secret",
          symbol: "plus",
          kind: "primary",
          shortcut: "n",
          run: () => askSet(),
        }),
    ),
    div({ class: "card" }, loaded(secrets, secretTable)),
    loaded(scopes, limitTable),
  ];
}

function secretTable({ items, more }) {
  if (!items.length) {
    return empty(
      "No secrets yet",
      "A sandbox gets a placeholder, which works only at the hosts that you name.",
    );
  }
  const headings = ["Name", "Scope", "Sent to", "Requests", "Rate", "Updated", "_Actions"];
  return [
    grid("Secrets", headings, items.map(row)),
    more && footnote("The first 1,000 are shown."),
  ];
}

function row(secret) {
  const { name, scope, binding, shared, inherited } = secret;
  const tool = (verb, symbol, run, kind) =>
    action({ name: verb, about: name, symbol, kind, compact: true, run: () => run(secret) });
  // A key below a secret's scope is told only what it needs in order to use it.
  const own = (content) => !inherited && content;
  return tr(
    { key: `${scope} ${name}` },
    td(
      { class: "name" },
      strong({ class: "mono" }, name),
      own(div({ class: "aside" }, `Version ${secret.version}`)),
    ),
    td(
      mono(format.scope(scope)),
      shared && div({ class: "aside tight" }, inherited ? "Shared from above" : "Shared below"),
    ),
    td(
      chips(binding.hosts),
      div({ class: "aside" }, [...binding.methods, ...binding.paths].join(" ")),
    ),
    td(own(meter(`Budget of ${name}`, secret.uses, secret.budget))),
    td(own(secret.rate || muted("Any"))),
    td({ class: "tight" }, muted(when(secret.update_time))),
    td(
      own(may("admin")) &&
        actions(
          tool(shared ? "Stop sharing" : "Share", "share", askShare),
          tool("Rotate", "key", askRotate),
          tool("Edit", "edit", askSet),
          tool("Delete", "trash", askDelete, "risky"),
        ),
    ),
  );
}

function limitTable({ items }) {
  const rows = items.flatMap(({ path, limits }) =>
    limits.map(({ secret, per_sandbox, uses, budget, rate }) =>
      tr(
        { key: `${path} ${secret} ${per_sandbox}` },
        td(mono(format.scope(path))),
        td({ class: "name" }, secret ? mono(secret) : "Every secret"),
        td(
          per_sandbox
            ? `${budget === undefined ? "Any number" : format.number(budget)} for each sandbox`
            : meter(`Budget of ${format.scope(path)}`, uses, budget),
        ),
        td(rate ? `${rate}${per_sandbox ? " for each sandbox" : ""}` : muted("Any")),
      ),
    ),
  );
  const headings = ["Scope and all below it", "Counts", "Requests", "Rate"];
  return rows.length > 0 && card("Limits on scopes", null, grid("Limits", headings, rows));
}

const valueField = (hint) => field("value", "Value", { type: "password", required: true, hint });

function askSet(old) {
  const joined = (name) => old?.binding[name].join(" ");
  ask({
    title: old ? `Edit ${old.name}` : "New secret",
    body: [
      !old &&
        sideBySide(
          field("name", "Name", {
            required: true,
            placeholder: "GITHUB_TOKEN",
            hint: "Its environment variable.",
          }),
          field("scope", "Scope", { placeholder: "Your key's own" }),
        ),
      valueField(
        old &&
          "A change needs the value again, so that no one can redirect one that they do not know.",
      ),
      field("hosts", "Hosts", {
        required: true,
        value: joined("hosts"),
        placeholder: "api.github.com",
      }),
      sideBySide(
        field("methods", "Methods", { value: joined("methods"), placeholder: "All" }),
        field("paths", "Path prefixes", { value: joined("paths"), placeholder: "All" }),
      ),
      field("header", "Header to set", {
        value: old?.binding.header,
        hint: "Optional, such as Authorization: Bearer {}",
      }),
      sideBySide(
        field("budget", "Budget in requests", {
          type: "number",
          min: 0,
          value: old?.budget,
          placeholder: "None",
        }),
        field("rate", "Rate", { value: old?.rate, placeholder: "Such as 10/min" }),
      ),
      field("shared", "Share it with every scope below its own", {
        type: "checkbox",
        value: "yes",
        defaultChecked: old?.shared,
      }),
      old &&
        field("reset", "Count its requests again from zero", { type: "checkbox", value: "yes" }),
    ],
    verb: "Save",
    async submit({ scope = old.scope, ...values }) {
      const name = old?.name ?? values.name.trim();
      // It is part of the route, where a slash or a dot would lead elsewhere.
      if (!NAME.test(name)) throw new Error(BAD_NAME);
      const path = v1`/secrets/${name}`;
      if (!old) await refuseIfTaken(path, scope.trim());
      const list = (field) =>
        values[field] === joined(field) ? old.binding[field] : words(values[field]);
      const body = {
        scope: scope.trim(),
        value: values.value,
        binding: {
          // Keeps what the form does not show, such as the kind.
          ...old?.binding,
          hosts: list("hosts"),
          methods: list("methods"),
          paths: list("paths"),
          header: values.header,
        },
        rate: values.rate.trim(),
        budget: values.budget || undefined,
        reset_uses: Boolean(values.reset),
        shared: Boolean(values.shared),
        // Refuses the edit if the secret was changed or revoked since the form opened.
        etag: old?.etag,
      };
      await call("PUT", path, { body });
      return `Saved ${name}.`;
    },
  });
}

/** The API would replace it, and its value could never be had back. */
async function refuseIfTaken(path, scope) {
  try {
    await call("GET", path, { query: { scope } });
  } catch (error) {
    if (error.reason === "NOT_FOUND") return;
    throw error;
  }
  throw new Error("This scope has a secret of that name. Edit or rotate that one.");
}

function askShare({ name, scope, shared }) {
  const below = `scopes below ${format.scope(scope)}`;
  ask({
    title: shared ? `Stop sharing ${name}?` : `Share ${name}?`,
    text: shared
      ? `Keys of ${below} can no longer use it, and their running sandboxes lose it.`
      : `Keys of all ${below} can then give it to their sandboxes. None can read it.`,
    verb: shared ? "Stop sharing" : "Share",
    async submit() {
      await call("POST", v1`/secrets/${name}/share`, { body: { scope, shared: !shared } });
      return shared ? `${name} is no longer shared.` : `Shared ${name}.`;
    },
  });
}

const askRotate = ({ name, scope }) =>
  ask({
    title: `Rotate ${name}`,
    text: "Running sandboxes use the new value from their next request.",
    body: valueField(),
    verb: "Rotate",
    submit: ({ value }) =>
      call("POST", v1`/secrets/${name}/rotate`, { body: { scope, value } }).then(
        () => `Rotated ${name}.`,
      ),
  });

const askDelete = ({ name, scope }) =>
  ask({
    title: `Delete ${name}?`,
    text: "Its value is erased. Running sandboxes lose it from their next request.",
    verb: "Delete",
    danger: true,
    submit: () =>
      call("DELETE", v1`/secrets/${name}`, { query: { scope } }).then(() => `Deleted ${name}.`),
  });
