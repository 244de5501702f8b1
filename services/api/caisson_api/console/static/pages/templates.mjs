import { askCreate, prepare, shapeFields, shapeOf, templateChoice } from "../actions/create.mjs";
import { call, get, v1 } from "../api/calls.mjs";
import { useLive } from "../api/live.mjs";
import { may } from "../api/session.mjs";
import * as format from "../logic/format.mjs";
import { ask } from "../ui/dialog.mjs";
import {
  action,
  actions,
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

export function TemplatesPage() {
  const live = useLive((signal) => get(v1`/templates`, {}, signal), []);
  const draw = ({ templates }) =>
    templates.length
      ? grid("Templates", ["Name", "Owner", "Tags", "Prepared", "_Actions"], templates.map(row))
      : empty("No templates", "Workers bring the built-in ones. None has reported yet.");
  return [
    h(PageHead, { title: "Templates", text: "The images that sandboxes start from." }),
    div(
      { class: "card" },
      loaded(live, draw),
      footnote(code("caisson template build"), " makes your own, from an image or a Dockerfile."),
    ),
  ];
}

function row(template) {
  const { id, name } = template;
  const [source, about] = templateChoice(template);
  return tr(
    { key: source },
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
    td(chips([...new Set(template.prepared_shapes.map(format.shape))], muted("Not prepared"))),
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
              run: () => askDelete(source, about),
            }),
          action({ name: "Prepare", about, run: () => askPrepare(source, about) }),
          action({ name: "Start", about, symbol: "play", run: () => askCreate(source, about) }),
        ),
    ),
  );
}

const askPrepare = (source, name) =>
  ask({
    title: `Prepare ${name}`,
    text: "Builds and boots it once in this shape, so that its first sandbox does not wait.",
    body: shapeFields(),
    verb: "Prepare",
    submit: (values, report) =>
      prepare(source, shapeOf(values), report).then(() => `${name} is ready.`),
  });

const askDelete = (id, name) =>
  ask({
    title: `Delete template ${name}?`,
    text: "Its builds go with it. Its sandboxes and snapshots go on.",
    verb: "Delete",
    danger: true,
    submit: () => call("DELETE", v1`/templates/${id}`).then(() => `Deleted template ${name}.`),
  });
