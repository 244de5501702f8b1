import { observable } from "./observable.mjs";

const STORED = "caisson.v1.theme";
const THEMES = ["system", "light", "dark"];

export const theme = observable(
  THEMES.find((each) => each === localStorage.getItem(STORED)) ?? "system",
);
document.documentElement.dataset.theme = theme.value;

export function nextTheme() {
  theme.set(THEMES[(THEMES.indexOf(theme.value) + 1) % THEMES.length]);
  document.documentElement.dataset.theme = theme.value;
  localStorage.setItem(STORED, theme.value);
}
