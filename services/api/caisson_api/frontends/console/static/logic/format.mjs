const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const SPANS = Object.entries({ d: 86400, h: 3600, min: 60 });
const MOST_NAMES = 5;

export function bytes(amount) {
  let value = Number(amount);
  let unit = 0;
  for (; value >= 1023.5 && unit < SIZES.length - 1; unit++) value /= 1024;
  const decimals = unit >= SIZES.indexOf("GiB") ? 2 : value < 10 ? 1 : 0;
  return `${Number(value.toFixed(decimals))} ${SIZES[unit]}`;
}

export const mebibytes = (amount) => bytes(amount * 2 ** 20);

export function span(seconds) {
  const [name, size] = SPANS.find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${name}`;
}

export function ago(time, now) {
  const seconds = (now - Date.parse(time)) / 1000;
  if (Math.abs(seconds) < 10) return "just now";
  return seconds > 0 ? `${span(seconds)} ago` : `in ${span(-seconds)}`;
}

export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

export function dateAndClock(time) {
  const date = new Date(time);
  const parts = [date.getFullYear(), date.getMonth() + 1, date.getDate()];
  return `${parts.map((part) => String(part).padStart(2, "0")).join("-")} ${clock(time)}`;
}

export const number = (amount) => Number(amount).toLocaleString("en");

export const count = (amount, one, many = `${one}s`) =>
  `${number(amount)} ${Number(amount) === 1 ? one : many}`;

export function firstFew(texts, separator = ", ") {
  const rest = texts.length - MOST_NAMES;
  return texts.slice(0, MOST_NAMES).join(separator) + (rest > 0 ? ` and ${rest} more` : "");
}

export const shape = ({ cpus, memory_mib }) => `${count(cpus, "CPU")} · ${mebibytes(memory_mib)}`;

export const scope = (path) => path || "/";

/** `SANDBOX_STATE_RUNNING` is `running`. Each of the API's enums has a prefix of two words. */
export const choice = (name) => String(name).split("_").slice(2).join(" ").toLowerCase();

export const permissions = (mode) =>
  [..."rwxrwxrwx"].map((letter, place) => (mode & (256 >> place) ? letter : "-")).join("");
