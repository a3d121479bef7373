// The chat page: connects its controls to the server and to the stored conversation.

import { fetchModel, streamChat, useKey } from "./api.js";
import { Conversation } from "./conversation.js";
import { keepDraft } from "./draft.js";
import { showKvUse, startMeters } from "./meters.js";
import { explain, explainTasks } from "./problems.js";
import { hasUnsaved, watchStorage } from "./storage.js";
import { transcript } from "./transcript.js";

const $ = (id) => document.getElementById(id);
const SAVE_EVERY_MS = 50; // a streaming reply is stored and drawn together, this often

watchStorage(() => keepingTheEndInView(() => ($("unsaved").hidden = !hasUnsaved())));
const setDraft = keepDraft($("message"));
const showTurns = transcript($("log"), retry);
const conversation = new Conversation(draw);
let model = null;
let running = null; // the reply that is streaming: { turn, request, meters, saveTimer }

function draw() {
  keepingTheEndInView(() => {
    showTurns(conversation.turns);
    $("cleared").hidden = !conversation.canUndo;
  });
}

function keepingTheEndInView(change) {
  const { scrollHeight, scrollTop, clientHeight } = $("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) scrollToEnd();
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showProblem(text) {
  keepingTheEndInView(() => {
    $("problem").textContent = text;
    $("problem").hidden = !text;
  });
}

function showError(error, hasHistory) {
  showProblem(explain(error, hasHistory));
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
  const reply = { turn, request: new AbortController(), meters: startMeters(), saveTimer: null };
  setRunning(reply);
  showProblem("");
  scrollToEnd();
  loadModel().catch(() => {}); // the server may have restarted with another; `send` reports errors
  try {
    for await (const chunk of streamChat(messages, reply.request.signal)) {
      if (running !== reply) return;
      receive(chunk);
    }
    if (running === reply) finish("interrupted");
  } catch (error) {
    if (running !== reply) return;
    const isWhole = turn.ending !== null;
    finish(error.status < 500 ? "refused" : "interrupted");
    if (!isWhole) showError(error, history.length > 0);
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
  const { turn, request, meters, saveTimer } = running;
  clearTimeout(saveTimer);
  request.abort();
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
  showProblem(canChat ? "" : explainTasks(model.tasks));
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
  if ($("unlock").hidden && !$("compose").hidden) showProblem("");
  $("message").focus();
});
$("undo").addEventListener("click", () => {
  conversation.undo();
  $("message").focus();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
  connect();
});
addEventListener("pagehide", () => finish("interrupted"));
addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});

draw();
connect();
