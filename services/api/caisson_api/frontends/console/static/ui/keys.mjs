// Keyboard shortcuts. A control has one by naming it in `aria-keyshortcuts` or `data-go`.

import { ask } from "./dialog.mjs";
import { dismissAll } from "./notices.mjs";
import { tags } from "./tags.mjs";

const { dd, div, dl, dt, kbd } = tags;
const HELP = [
  ["g s", "Sandboxes"],
  ["g n", "Snapshots"],
  ["g e", "Egress"],
  ["g k", "Secrets"],
  ["g t", "Templates"],
  ["g w", "Workers"],
  ["1 … 5", "A sandbox's tabs"],
  ["j k", "Next and previous row"],
  ["/", "Filter"],
  ["n", "New sandbox, secret or folder"],
  ["Ctrl+M", "Leave the terminal"],
  ["Esc", "Close a dialog or message"],
];

export const showKeys = () =>
  ask({
    title: "Keyboard shortcuts",
    body: dl(
      { class: "keys" },
      HELP.map(([keys, meaning]) =>
        div(dt(keys.split(" ").map((key) => (key === "…" ? key : kbd(key)))), dd(meaning)),
      ),
    ),
  });

const onShow = (selector) =>
  [...document.querySelectorAll(selector)].filter((element) => element.offsetParent);

function moveRow(step) {
  const stops = "a[href], button";
  const rows = onShow("main tbody tr, main [data-row]").filter((row) => row.querySelector(stops));
  const here = rows.findIndex((row) => row.contains(document.activeElement));
  rows[here < 0 ? 0 : here + step]?.querySelector(stops).focus();
}

let previous = "";

export function onKeyDown(event) {
  const { key, target } = event;
  // A key that is held down would also press the button that takes this one's place.
  if (event.repeat && key === "Enter") return event.preventDefault();
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog")) return;
  if (target.matches("input, select, textarea")) {
    if (key === "Escape") document.querySelector("main").focus();
    if (key === "Enter" && target.type === "search") {
      event.preventDefault();
      moveRow(0);
    }
    return;
  }
  const attribute = previous === "g" ? "data-go" : "aria-keyshortcuts";
  const control = onShow(`[${attribute}]`).find((each) => each.getAttribute(attribute) === key);
  previous = key;
  if (control?.matches("input")) control.focus();
  else if (control) control.click();
  else if (key === "j" || key === "k") moveRow(key === "j" ? 1 : -1);
  else if (key === "Escape") dismissAll();
  else return;
  event.preventDefault();
}
