// Browser storage, and messages between the page's tabs.
// A browser may block either. The page then works from memory, and says so.

const VERSION = 1; // of every record and message; those of another version are left alone
// Servers under different prefixes of one proxy share an origin, and so a storage area.
const PREFIX = `ferrule:${new URL(".", location).pathname}:`;

let onChange = () => {};

/** JSON records in one storage area. Even naming the area throws where storage is blocked. */
class Store {
  unsaved = new Map(); // what the browser refused, by key

  constructor(areaName) {
    this.areaName = areaName;
  }

  read(key) {
    try {
      const record = JSON.parse(window[this.areaName].getItem(PREFIX + key));
      return record.version === VERSION ? record.value : undefined;
    } catch {
      return undefined;
    }
  }

  /** Returns the keys that begin with `start`, in order. */
  keys(start) {
    try {
      const keys = Object.keys(window[this.areaName]);
      const found = keys.filter((key) => key.startsWith(PREFIX + start));
      return found.map((key) => key.slice(PREFIX.length)).sort();
    } catch {
      return [];
    }
  }

  write(key, value) {
    try {
      window[this.areaName].setItem(PREFIX + key, JSON.stringify({ version: VERSION, value }));
      this.unsaved.delete(key);
    } catch {
      this.unsaved.set(key, value);
    }
    onChange();
  }

  remove(...keys) {
    keys.forEach((key) => this.unsaved.delete(key));
    try {
      keys.forEach((key) => window[this.areaName].removeItem(PREFIX + key));
      for (const [key, value] of [...this.unsaved]) this.write(key, value); // it may fit now
    } catch {
      // Blocked storage holds nothing to remove.
    }
    onChange();
  }
}

/** The store that all tabs share, which is kept after they close. */
export const browserStore = new Store("localStorage");
/** This tab's own store, which survives a reload and is deleted when the tab closes. */
export const tabStore = new Store("sessionStorage");

export const hasUnsaved = () => browserStore.unsaved.size > 0;

export function watchStorage(listener) {
  onChange = listener;
}

/** Passes the other tabs' messages on `topic` to `receive`, and returns a function that sends. */
export function openChannel(topic, receive) {
  try {
    const channel = new BroadcastChannel(`${PREFIX}${topic}:${VERSION}`);
    channel.onmessage = (event) => receive(event.data);
    return (message) => channel.postMessage(message);
  } catch {
    return () => {};
  }
}

/** Returns a unique key that sorts by age, and after `previous` even if the clock was set back. */
export function newKey(kind, previous = "") {
  const time = Math.max(Date.now(), Number(previous.split(":")[1]) + 1 || 0);
  return `${kind}:${time}:${crypto.getRandomValues(new Uint32Array(1))}`;
}
