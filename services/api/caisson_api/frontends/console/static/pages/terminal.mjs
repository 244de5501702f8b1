import { useEffect, useMemo, useRef, useState } from "hooks";
import { lifecycleActions } from "../actions/lifecycle.mjs";
import { sleep } from "../api/calls.mjs";
import { inView, refresh, useTask } from "../api/live.mjs";
import { Shell } from "../api/shell.mjs";
import { choice } from "../logic/format.mjs";
import { action, actions } from "../ui/parts.mjs";
import { Screen } from "../ui/screen.mjs";
import { useObserved } from "../ui/observable.mjs";
import { h, tags } from "../ui/tags.mjs";
import { Usage } from "./overview.mjs";
import { RefusedHosts } from "./refusals.mjs";

const { div, footer, iframe, kbd, section, span } = tags;
const RETRY_MILLISECONDS = 2000;

export const TerminalTab = ({ sandbox, shown }) =>
  div(
    { class: "workbench", hidden: !shown },
    h(Terminal, { sandbox, shown }),
    shown && div({ class: "rail" }, h(Usage, { sandbox }), h(RefusedHosts, { sandbox })),
  );

/** @typedef {{attached?: boolean, ended?: string, problem?: string}} Status */
function Terminal({ sandbox, shown }) {
  const shell = useMemo(() => new Shell(sandbox.id), []);
  const [screen, setScreen] = useState(/** @type {Screen=} */ (undefined));
  const [{ attached, ended, problem }, setStatus] = useState(/** @type {Status} */ ({}));
  const [round, setRound] = useState(0);
  const { late, stopped } = useObserved(shell.input.status);
  const bar = useRef(null);
  const running = sandbox.state === "SANDBOX_STATE_RUNNING";
  // Attaching would wake a sleeping sandbox, and a hidden tab should hold no connection.
  const wanted = useObserved(inView) && running && Boolean(screen) && !ended;
  const again = () => {
    if (ended) shell.input.resume();
    setStatus({});
    setRound((before) => before + 1);
  };

  useTask(
    async (signal) => {
      while (wanted && !signal.aborted) {
        try {
          if (await shell.open(screen.size, signal)) screen.reset();
          signal.throwIfAborted();
          setStatus({ attached: true });
          const exit = await shell.follow((bytes, old) => screen.show(bytes, old), signal);
          return setStatus({ ended: `The shell exited with ${exit?.code}.` });
        } catch (error) {
          if (signal.aborted) return;
          setStatus({ problem: error.message });
          refresh();
          if (!error.transient) return;
          await sleep(RETRY_MILLISECONDS);
        }
      }
    },
    [wanted, round],
  );
  // An operation breaks the stream. Only the record shows whether the sandbox is meant to run on.
  useEffect(() => {
    if (problem && running) again();
  }, [sandbox.update_time]);

  const usable = attached && wanted;
  if (screen) {
    screen.onInput = (bytes) => {
      if (running && !ended) shell.input.type(bytes);
      else shell.input.stop("The shell was not running.");
    };
    screen.onLeave = () => bar.current.focus();
    screen.onResize = () => usable && shell.resize(screen.size).catch(() => {});
  }
  useEffect(() => {
    if (usable && shown && !stopped && !document.querySelector("dialog")) screen.focus();
  }, [attached, shown, running, stopped]);

  function status() {
    if (!running) {
      return [
        `The sandbox is ${choice(sandbox.state)}.`,
        lifecycleActions(sandbox, { slot: "wake" }),
      ];
    }
    if (stopped && !ended) {
      return [
        `Input has stopped. Check the line, as some keys may not have arrived. ${stopped}`,
        action({ slot: "input", name: "Type again", run: () => shell.input.resume() }),
      ];
    }
    if (ended || problem) {
      return [ended ?? problem, action({ name: ended ? "New shell" : "Reconnect", run: again })];
    }
    if (!attached) return ["Connecting…"];
    return [
      late ? "Keys are waiting to be sent…" : [kbd("Ctrl+M"), " leaves the terminal"],
      action({ name: "End shell", run: () => shell.end() }),
    ];
  }

  const [text, buttons] = status();
  return section(
    { class: `terminal ${usable && !stopped ? "" : "idle"}`, "aria-label": "Terminal" },
    iframe({
      src: "terminal/frame.html",
      sandbox: "allow-scripts",
      title: `Shell in ${sandbox.id}`,
      onLoad: async ({ target }) => setScreen(await Screen.of(target)),
    }),
    footer(
      { ref: bar, tabIndex: -1, class: stopped && running && !ended ? "bad" : "" },
      span({ role: "status" }, text),
      actions(buttons),
    ),
  );
}
