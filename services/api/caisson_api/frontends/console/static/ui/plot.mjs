import { useState } from "hooks";
import { clock } from "../logic/format.mjs";
import { tags } from "./tags.mjs";

const { div, header, h2, path, section, span, strong, svg } = tags;
const LEAST_MILLISECONDS = 60_000;

/** `points` are `{time, value}`, oldest first. A guest reports them, so they are held to `top`. */
export function Plot({ name, points, top, write, tone, absent }) {
  const [pointed, setPointed] = useState();
  const end = points.at(-1)?.time;
  const width = Math.max(end - points[0]?.time, LEAST_MILLISECONDS);
  const x = ({ time }) => 100 - ((end - time) / width) * 100;
  const y = ({ value }) => 100 - Math.min(value / top || 0, 1) * 100;
  const line = points.map((each) => `${x(each).toFixed(2)} ${y(each).toFixed(2)}`).join("L");
  const chosen = points.find(({ time }) => time === pointed);
  const shown = chosen ?? points.at(-1);

  function onPointerMove(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point) - ((event.clientX - left) / width) * 100);
    setPointed(points.reduce((best, each) => (distance(each) < distance(best) ? each : best)).time);
  }

  function onKeyDown({ key }) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) setPointed((points[points.indexOf(shown) + step] ?? shown).time);
  }

  const leave = () => setPointed(undefined);
  return section(
    { class: `card plot ${tone}`, "aria-label": name },
    header(
      h2(name),
      shown &&
        span(
          strong(write(shown.value)),
          span(
            { class: "muted" },
            chosen ? ` at ${clock(chosen.time)}` : !write(top).endsWith("%") && ` of ${write(top)}`,
          ),
        ),
    ),
    shown
      ? div(
          {
            class: "area",
            tabIndex: 0,
            role: "img",
            "aria-label": `${name}: ${write(shown.value)} at ${clock(shown.time)}`,
            onPointerMove,
            onPointerLeave: leave,
            onBlur: leave,
            onKeyDown,
          },
          svg(
            { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
            path({ class: "rules", d: "M0 0H100M0 50H100M0 100H100" }),
            path({ class: "fill", d: `M${x(points[0])} 100L${line}V100z` }),
            path({ class: "line", d: `M${line}` }),
          ),
          span({ class: "dot", style: { left: `${x(shown)}%`, top: `${y(shown)}%` } }),
        )
      : div({ class: "area vacant muted" }, absent),
    div({ class: "axis muted" }, shown && [span(clock(end - width)), span(clock(end))]),
  );
}
