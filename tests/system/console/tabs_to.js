// How many presses of Tab should take the focus to a control. Below zero, they are Shift+Tab.
(control) => {
  const focused = document.activeElement;
  if (control === focused) return 0;
  if (focused.matches("iframe")) return "in the terminal";
  const within = document.querySelector("dialog[open]") ?? document;
  const stops = [...within.querySelectorAll("*")].filter(
    (each) => each === focused || (each.tabIndex >= 0 && each.checkVisibility()),
  );
  const [from, to] = [stops.indexOf(focused), stops.indexOf(control)];
  if (from < 0 || to < 0) return 1;
  // The terminal keeps Tab for itself, so the way past it is to stop there and leave it.
  const frame = stops.findIndex((each) => each.matches("iframe"));
  if (from < frame && frame < to) return frame - from;
  return to < frame && frame < from ? 1 : to - from;
};
