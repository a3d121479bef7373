// Turns each error into a message that says what happened and what to do next.

import { ApiError, getApiKey } from "./api.js";

const PROXY_FAILED =
  "A proxy answered, but could not reach the server. Check that the server is running, " +
  "then try again.";
const BY_STATUS = {
  400: "The server could not accept this chat. Fix what the details name, then try again.",
  403:
    "The server does not accept requests from this address. Open the page at the server's own " +
    "address, or have this one added to --allowed-hosts or --allowed-origins.",
  408: "The message took too long to reach the server. Check your connection, then try again.",
  413: "This chat is too large to send. Shorten the message, or press Clear to start anew.",
  429: "The server is busy with other requests. Wait a moment, then try again.",
  500: "The server failed while answering. Try again; if it fails again, look at the server's log.",
  502: PROXY_FAILED,
  503: "The server is shutting down or its engine has stopped. Try again once it is back.",
  504: PROXY_FAILED,
};
const UNEXPECTED =
  "The answer was not one that this page understands. Reload the page; if a proxy stands in " +
  "front of the server, check where it sends requests.";

/** Returns the message for `error`. `hasHistory` says that clearing the chat would make room. */
export function explainError(error, hasHistory = false) {
  if (!(error instanceof ApiError)) return UNEXPECTED;
  if (!error.status) {
    return (
      "The server cannot be reached, or the connection to it broke. Check that it is running, " +
      "then try again."
    );
  }
  if (error.code === "context_length_exceeded") return explainFullContext(error, hasHistory);
  if (error.status === 401) return explainKey(getApiKey());
  const advice = BY_STATUS[error.status] ?? `${UNEXPECTED} (HTTP ${error.status})`;
  return error.message ? `${advice}\nDetails: ${error.message}` : advice;
}

function explainFullContext(error, hasHistory) {
  const size = error.message.match(/\d+ tokens/)?.[0];
  const context = `the model's context${size ? ` of ${size}` : ""}`;
  return hasHistory
    ? `This chat is too long for ${context}. Shorten the message, or press Clear to start a ` +
        "new chat; your message is kept."
    : `This message is too long for ${context}. Shorten it, then try again.`;
}

function explainKey(key) {
  if (!key) return "This server needs an API key. Enter it below.";
  const [stray] = key.match(/["'`]|[^ -~]/u) ?? [];
  if (!stray) return "The server refused that key. Check it, and enter it again.";
  const name = /["'`\p{Pi}\p{Pf}„]/u.test(stray)
    ? `a quotation mark (${stray})`
    : `an unusual character (${/[\p{C}\p{Z}]/u.test(stray) ? "an invisible one" : stray})`;
  return (
    `That key did not work. It contains ${name}, which copying from a document can add. ` +
    "Enter the key alone, without quotes or extra characters."
  );
}

const ROUTES = {
  embed: ["/v1/embeddings"],
  score: ["/v1/rerank", "/score"],
  classify: ["/classify"],
};

export function explainTasks(tasks) {
  const routes = tasks
    .flatMap((task) => ROUTES[task])
    .join(", ")
    .replace(/, (?!.*,)/, " or ");
  return (
    `This model cannot chat; it can ${tasks.join(" and ")}. Use ${routes}. ` +
    "To chat, serve a model that generates text and reload this page."
  );
}
