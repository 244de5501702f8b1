import {
  askCreate,
  prepare,
  shapeFields,
  shapeOf,
  templateChoices,
  templateTitle,
} from "../actions/create.mjs";
import { call, get, list, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { ask, field } from "../ui/dialog.mjs";
import {
  action,
  actions,
  badge,
  chips,
  empty,
  footnote,
  grid,
  loaded,
  mono,
  muted,
  PageHead,
} from "../ui/parts.mjs";
import { h, tags } from "../ui/tags.mjs";

const { code, div, strong, td, tr } = tags;

/** Each template, with its latest build. */
async function read(signal) {
  const [{ templates }, builds] = await Promise.all([
    get(v1`/templates`, {}, signal),
    list(v1`/builds`, "builds", {}, signal),
  ]);
  const latest = new Map(builds.items.reverse().map((build) => [build.template_id, build]));
  return templates.map((template) => ({ ...template, build: latest.get(template.id) }));
}

export function TemplatesPage() {
  const live = useLive(read, []);
  const draw = (templates) =>
    templates.length
      ? grid("Templates", ["Name", "Owner", "Tags", "State", "_Actions"], templates.map(row))
      : empty("No templates", "Workers bring the built-in ones. None has reported yet.");
  return [
    h(PageHead, { title: "Templates", text: "The images that sandboxes start from." }),
    div(
      { class: "card" },
      loaded(live, draw),
      footnote(code("caisson template build"), " makes one from an OCI image or a Dockerfile."),
    ),
  ];
}

function state({ id, tags, build, prepared_shapes }) {
  const shapes = [...new Set(prepared_shapes.map(format.shape))];
  const progress = format.choice(build?.state ?? "BUILD_STATE_READY");
  return [
    // The shapes are those of the tag `default`.
    (!id || tags.some(({ name }) => name === "default")) &&
      div(chips(shapes, muted("Not prepared"))),
    progress === "ready"
      ? id && !tags.length && muted("No tagged build")
      : badge(progress === "failed" ? "build failed" : progress),
    progress === "failed" &&
      div(
        { class: "aside cause" },
        build.failed_step && `At step ${build.failed_step}: `,
        build.error,
      ),
  ];
}

function row(template) {
  const { id, name } = template;
  const [about, choices] = [templateTitle(template), templateChoices(template)];
  return tr(
    { key: id || name },
    td({ class: "described" }, strong(name), div({ class: "aside" }, template.description)),
    td(
      { class: "tight" },
      id
        ? [mono(format.scope(template.scope)), template.shared && muted(" shared")]
        : muted("Built in"),
    ),
    td(
      chips(
        template.tags.map((tag) => tag.name),
        "",
      ),
    ),
    td(state(template)),
    td(
      may("use") &&
        actions(
          id &&
            action({
              name: "Delete",
              about,
              symbol: "trash",
              kind: "risky",
              compact: true,
              run: () => askDelete(id, about),
            }),
          choices.length > 0 && [
            action({ name: "Prepare", about, run: () => askPrepare(choices, about) }),
            action({ name: "Start", about, symbol: "play", run: () => askCreate(...choices[0]) }),
          ],
        ),
    ),
  );
}

const askPrepare = (choices, name) =>
  ask({
    title: `Prepare ${name}`,
    text: "Builds and boots it once in this shape, so that its first sandbox does not wait.",
    body: [choices.length > 1 && field("source", "Tag", { options: choices }), shapeFields()],
    verb: "Prepare",
    async submit({ source = choices[0][0], ...values }, report) {
      await prepare(source, shapeOf(values), report);
      return `${new Map(choices).get(source)} is ready.`;
    },
  });

const askDelete = (id, name) =>
  ask({
    title: `Delete template ${name}?`,
    text: "Its builds go with it. Its sandboxes and snapshots go on.",
    verb: "Delete",
    danger: true,
    submit: () => call("DELETE", v1`/templates/${id}`).then(() => `Deleted template ${name}.`),
  });
