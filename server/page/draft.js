// Keeps the unsent text of the message box. Each tab has its own draft, and a new tab starts
// with the newest one, so that closing a tab loses nothing.

import { browserStore, newKey, openChannel, tabStore } from "./storage.js";

/** Restores the draft of `box` and saves each edit. Returns a function that sets its text. */
export function persistDraft(box) {
  const ownKey = tabStore.read("draft");
  let key = ownKey ?? browserStore.keys("draft:").at(-1) ?? newKey("draft");
  let isOwn = Boolean(ownKey); // if not, the box follows the tab that the draft came from

  const broadcast = openChannel("draft", (edit) => {
    if (edit.key !== key) return;
    if (isOwn || !edit.text) key = newKey("draft");
    if (isOwn) save(); // the other tab has taken the old record over
    else box.value = edit.text;
  });

  function save() {
    broadcast({ key, text: box.value });
    if (box.value) {
      browserStore.write(key, box.value);
    } else {
      browserStore.remove(key);
      key = newKey("draft");
    }
    tabStore.write("draft", key);
    isOwn = true;
  }

  const typedWhileLoading = box.value;
  box.value = (browserStore.read(key) ?? "") + typedWhileLoading;
  if (typedWhileLoading) save();
  box.addEventListener("input", save);
  return (text) => {
    box.value = text;
    save();
  };
}
