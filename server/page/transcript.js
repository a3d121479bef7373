// Draws the conversation. All of it enters the page as text, never as markup.
// Elements are updated in place, so a selection or a focused button outlives the next token.

import { splitCode } from "./markdown.js";

const COPIED_MS = 2000;
const NOTES = {
  stopped: "Stopped.",
  interrupted: "Interrupted before the reply was complete.",
  refused: "The server did not take this message.",
  length: "Cut off at the length limit.",
  context: "Cut off at the length limit: the model's context is full. Press Clear to start anew.",
};

/** Returns a function that makes `log` show a list of turns. */
export function createTranscript(log, onRetry) {
  const views = new Map();
  return (turns) => {
    const keys = new Set(turns.map((turn) => turn.key));
    for (const [key, view] of views) {
      if (keys.has(key)) continue;
      view.element.remove();
      views.delete(key);
    }
    turns.forEach((turn, index) => {
      if (!views.has(turn.key)) {
        views.set(turn.key, turnView(turn, onRetry));
        log.insertBefore(views.get(turn.key).element, log.children[index] ?? null);
      }
      views.get(turn.key).show(turn);
    });
  };
}

function turnView({ question }, onRetry) {
  const reasoning = create("p", { className: "reasoning" });
  const content = create("div", { className: "content" });
  const note = create("p", { className: "note" });
  const retry = smallButton("Try again", () => onRetry(shown));
  const asked = create("article", { className: "user", ariaLabel: "You" }, question);
  const reply = create("article", { className: "assistant", ariaLabel: "Model" });
  reply.append(reasoning, content, note, retry);
  const element = create("div", { className: "turn" }, asked, reply);
  let shown = null;

  function show(turn) {
    if (turn === shown) return;
    shown = turn;
    const isUnanswered = Boolean(turn.ending) && !turn.content.trim();
    setText(reasoning, turn.reasoning);
    showPieces(content, splitCode(turn.content));
    setText(note, noteText(turn.ending, isUnanswered));
    retry.hidden = !isUnanswered;
  }
  return { element, show };
}

function noteText(ending, isUnanswered) {
  const note = NOTES[ending];
  if (isUnanswered) return `${note ?? "The reply was empty."} The model will not see this turn.`;
  return ending === "length" ? `${note} Ask for the rest.` : (note ?? "");
}

function showPieces(parent, pieces) {
  pieces.forEach(({ kind, text, language }, index) => {
    if (parent.children[index]?.className !== kind) {
      while (parent.children[index]) parent.lastChild.remove();
      const tag = kind === "span" ? "code" : "span";
      parent.append(kind === "block" ? codeBlock() : create(tag, { className: kind }));
    }
    const element = parent.children[index];
    if (kind === "block") setText(element.querySelector(".language"), language);
    setText(element.querySelector("code") ?? element, text);
  });
  while (parent.children[pieces.length]) parent.lastChild.remove();
}

function codeBlock() {
  const code = create("code");
  const button = smallButton("Copy", async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Selected: copy it by hand";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  const language = create("span", { className: "language" });
  const bar = create("div", { className: "bar" }, language, button);
  // Focusable, so that long lines can be scrolled by keyboard.
  return create("div", { className: "block" }, bar, create("pre", { tabIndex: 0 }, code));
}

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // Browsers offer navigator.clipboard only over HTTPS and on localhost.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

function setText(element, text) {
  const node = element.firstChild;
  if (!node || !text.startsWith(node.data)) element.textContent = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function smallButton(label, onclick) {
  return create("button", { type: "button", className: "secondary small", onclick }, label);
}

function create(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
