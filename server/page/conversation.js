// The conversation, which all tabs on one server share.
// A turn is { key, question, reasoning, content, ending }; `ending` is null while it streams.
// Each turn is a record of its own, so two tabs never write over each other's.

import { browserStore, newKey, openChannel, tabStore } from "./storage.js";

const TEXT_FIELDS = ["key", "question", "reasoning", "content"];
const isTurn = (turn) => TEXT_FIELDS.every((field) => typeof turn?.[field] === "string");
const isChat = (chat) => Array.isArray(chat) && chat.every(isTurn);
// Marks a streaming turn as interrupted. If its tab is still open, the next update corrects that.
const asFinished = (turn) => ({ ...turn, ending: turn.ending ?? "interrupted" });

export class Conversation {
  #turns = new Map();
  #cleared; // the chats that Undo can bring back, oldest first
  #onChange;
  #broadcast = openChannel("conversation", (change) => this.#apply(change));

  constructor(onChange) {
    const stored = browserStore.keys("turn:").map((key) => browserStore.read(key));
    for (const turn of stored.filter(isTurn)) this.#turns.set(turn.key, asFinished(turn));
    this.#cleared = [tabStore.read("cleared")].flat().filter(isChat);
    this.#onChange = onChange;
  }

  get turns() {
    return [...this.#turns.keys()].sort().map((key) => this.#turns.get(key));
  }

  get canUndo() {
    return this.#cleared.length > 0;
  }

  /** The messages for the model. Turns without an answer are left out, so that roles alternate. */
  get messages() {
    return this.turns
      .filter((turn) => turn.content.trim())
      .flatMap((turn) => [
        { role: "user", content: turn.question },
        { role: "assistant", content: turn.content },
      ]);
  }

  ask(question) {
    const key = newKey("turn", this.turns.at(-1)?.key);
    const turn = { key, question, reasoning: "", content: "", ending: null };
    this.save(turn);
    return turn;
  }

  save(turn) {
    this.#commit({ saved: [{ ...turn }] });
  }

  remove(turn) {
    this.#commit({ removed: [turn.key] });
  }

  /** Deletes the chat from the browser. Each open tab keeps a copy for Undo until it closes. */
  clear() {
    const turns = this.turns.map(asFinished);
    if (turns.length) this.#commit({ removed: turns.map((turn) => turn.key), cleared: turns });
  }

  /** Brings back the last cleared chat, ahead of whatever has been said since. */
  undo() {
    if (this.canUndo) this.#commit({ saved: this.#cleared.at(-1) });
  }

  #commit(change) {
    for (const turn of change.saved ?? []) browserStore.write(turn.key, turn);
    if (change.removed) browserStore.remove(...change.removed);
    this.#broadcast(change);
    this.#apply(change);
  }

  #apply({ saved = [], removed = [], cleared }) {
    for (const turn of saved) this.#turns.set(turn.key, turn);
    for (const key of removed) this.#turns.delete(key);
    const isGone = (turn) => !this.#turns.has(turn.key);
    if (cleared || !this.#cleared.flat().every(isGone)) {
      const chats = [...this.#cleared, cleared ?? []].map((chat) => chat.filter(isGone));
      this.#cleared = chats.filter((chat) => chat.length);
      if (this.canUndo) tabStore.write("cleared", this.#cleared);
      else tabStore.remove("cleared");
    }
    this.#onChange();
  }
}
