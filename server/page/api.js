// Requests to the server. Addresses are relative, so the page also works under a proxy's prefix.

let apiKey = ""; // never stored: a reload asks for it again

/** A failed request: an HTTP `status`, or none if the connection itself failed. */
export class ApiError extends Error {
  constructor(status, { message, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const getApiKey = () => apiKey;

export function setApiKey(key) {
  apiKey = key;
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) {
    if (/\p{Cc}/u.test(apiKey)) throw new ApiError(401); // no header can carry it
    // A header's characters are bytes, and the server compares keys as UTF-8.
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  }
  const response = await fetch(path, { ...options, headers }).catch(throwConnectionError);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are HTML
  throw new ApiError(response.status, body?.error ?? {});
}

function throwConnectionError() {
  throw new ApiError();
}

export const fetchModel = async () => (await (await request("v1/models")).json()).data[0];
export const fetchStats = async () => (await request("stats")).json();

/** Yields the chunks of the reply to `messages`, and throws unless the stream ends properly. */
export async function* streamChat(messages, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages, stream: true, stream_options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
    throw new ApiError(response.status);
  }
  for await (const line of readLines(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(500, chunk.error);
    yield chunk;
  }
  throwConnectionError();
}

async function* readLines(response) {
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(throwConnectionError);
    if (done) return;
    const lines = (unfinished + decoder.decode(value, { stream: true })).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
