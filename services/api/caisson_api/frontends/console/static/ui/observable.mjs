import { useEffect, useState } from "hooks";

/** A value that can be watched. */
export function observable(value) {
  const watchers = new Set();
  return {
    value,
    set(next) {
      if (next === this.value) return;
      this.value = next;
      for (const watcher of [...watchers]) watcher(next);
    },
    watch(watcher) {
      watchers.add(watcher);
      return () => watchers.delete(watcher);
    },
    /** Resolves at the next change, or after that long. */
    next(milliseconds) {
      return new Promise((resolve) => {
        const finish = () => {
          clearTimeout(timer);
          stop();
          resolve();
        };
        const timer = Number.isFinite(milliseconds) ? setTimeout(finish, milliseconds) : undefined;
        const stop = this.watch(finish);
      });
    },
  };
}

export function useObserved(source) {
  const [, setSeen] = useState(source.value);
  useEffect(() => {
    setSeen(source.value);
    return source.watch(setSeen);
  }, [source]);
  return source.value;
}
