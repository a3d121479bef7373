// The chat page: connects its controls to the server and to the stored conversation.

import { fetchModel, setApiKey, streamChat } from "./api.js";
import { Conversation } from "./conversation.js";
import { persistDraft } from "./draft.js";
import { showKvUse, startMeters } from "./meters.js";
import { explainError, explainTasks } from "./errors.js";
import { hasUnsaved, watchStorage } from "./storage.js";
import { createTranscript } from "./transcript.js";

const $ = (id) => document.getElementById(id);
const SAVE_EVERY_MS = 50; // how often a streaming reply is stored and drawn

watchStorage(() => withAutoScroll(() => ($("unsaved").hidden = !hasUnsaved())));
const setDraft = persistDraft($("message"));
const showTurns = createTranscript($("log"), retry);
const conversation = new Conversation(draw);
let model = null;
let running = null; // the reply that is streaming: { turn, controller, meters, saveTimer }

function draw() {
  withAutoScroll(() => {
    showTurns(conversation.turns);
    $("cleared").hidden = !conversation.canUndo;
  });
}

/** Runs `change`, and keeps the view at the end if it was there. */
function withAutoScroll(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showAlert(text) {
  withAutoScroll(() => {
    $("alert").textContent = text;
    $("alert").hidden = !text;
  });
}

function showError(error, hasHistory) {
  showAlert(explainError(error, hasHistory));
  if (error.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    $("key").select();
  }
}

function setRunning(reply) {
  running = reply;
  // A button that is hidden drops the focus, and the next Tab could land anywhere.
  if ($("actions").contains(document.activeElement)) $("message").focus();
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("log").ariaBusy = String(Boolean(running));
}

async function send(question) {
  const history = conversation.messages;
  const messages = [...history, { role: "user", content: question }];
  const turn = conversation.ask(question);
  const reply = { turn, controller: new AbortController(), meters: startMeters(), saveTimer: null };
  setRunning(reply);
  showAlert("");
  scrollToEnd();
  loadModel().catch(() => {}); // a restart may have changed the model; errors are shown below
  try {
    for await (const chunk of streamChat(messages, reply.controller.signal)) {
      if (running !== reply) return;
      receive(chunk);
    }
    if (running === reply) finish("interrupted");
  } catch (error) {
    if (running !== reply) return;
    const isComplete = turn.ending !== null;
    finish(error.status < 500 ? "refused" : "interrupted");
    if (!isComplete) showError(error, history.length > 0);
  }
}

function receive({ choices: [choice], usage }) {
  if (!choice) return;
  const { turn, meters } = running;
  const { reasoning, content } = choice.delta;
  turn.reasoning += reasoning ?? "";
  turn.content += content ?? "";
  if (usage && (reasoning || content)) meters.count(usage.completion_tokens);
  if (choice.finish_reason === "length") {
    turn.ending = usage?.total_tokens >= model?.max_model_len ? "context" : "length";
  } else if (choice.finish_reason) {
    turn.ending = "complete";
  }
  running.saveTimer ??= setTimeout(() => {
    running.saveTimer = null;
    conversation.save(turn);
  }, SAVE_EVERY_MS);
}

/** Ends the running reply at once. `ending` applies unless the server has given its own. */
function finish(ending) {
  if (!running) return;
  const { turn, controller, meters, saveTimer } = running;
  clearTimeout(saveTimer);
  controller.abort();
  meters.stop();
  if (turn.ending || turn.reasoning || turn.content || $("message").value) {
    conversation.save({ ...turn, ending: turn.ending ?? ending });
  } else {
    conversation.remove(turn); // nothing came and the box is free, so the question goes back
    setDraft(turn.question);
  }
  setRunning(null);
}

function retry(turn) {
  $("message").focus();
  if (running) return;
  if (!turn.reasoning) conversation.remove(turn);
  send(turn.question);
}

async function loadModel() {
  model = await fetchModel();
  $("model").textContent = model.id;
}

async function connect() {
  try {
    await loadModel();
  } catch (error) {
    return showError(error);
  }
  const canChat = model.tasks.includes("generate");
  $("compose").hidden = !canChat;
  showAlert(canChat ? "" : explainTasks(model.tasks));
  if (!$("unlock").hidden) $("message").focus();
  $("unlock").hidden = true;
  $("key").value = "";
  if (canChat) await showKvUse();
}

$("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("message").value;
  if (running || !text.trim()) return;
  setDraft("");
  send(text);
});
$("message").addEventListener("keydown", (event) => {
  // Safari ends a composition before its Enter arrives, which only the key code shows.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!event.repeat) $("compose").requestSubmit();
});
$("actions").addEventListener("mousedown", (event) => {
  event.preventDefault(); // or a double click's second half would take the focus from the box
  $("message").focus();
});
$("stop").addEventListener("click", () => finish("stopped"));
$("clear").addEventListener("click", () => {
  finish("stopped");
  conversation.clear();
  if ($("unlock").hidden && !$("compose").hidden) showAlert("");
  $("message").focus();
});
$("undo").addEventListener("click", () => {
  conversation.undo();
  $("message").focus();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey($("key").value.trim());
  connect();
});
addEventListener("pagehide", () => finish("interrupted"));
addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});

draw();
connect();
