// The figures in the header: tokens/s, the time to the first token, and KV use.

import { fetchStats } from "./api.js";

const $ = (id) => document.getElementById(id);
const KV_POLL_MS = 500;

export async function showKvUse() {
  try {
    const stats = await fetchStats();
    const percent = (100 * stats.num_blocks_held) / Math.max(1, stats.num_blocks);
    $("kv").textContent = `${percent.toFixed(1)}% (${stats.num_blocks_held} blocks)`;
  } catch {
    $("kv").textContent = "–";
  }
}

/** Measures one reply. Call `count` with its tokens so far, and `stop` when it has ended. */
export function startMeters() {
  const sentAt = performance.now();
  const polling = setInterval(showKvUse, KV_POLL_MS);
  let first = null;
  $("speed").textContent = $("latency").textContent = "–";
  return {
    count(tokens) {
      const now = performance.now();
      first ??= { at: now, tokens };
      $("latency").textContent = `${Math.round(first.at - sentAt)} ms`;
      if (tokens > first.tokens && now > first.at) {
        $("speed").textContent = ((1000 * (tokens - first.tokens)) / (now - first.at)).toFixed(1);
      }
    },
    stop() {
      clearInterval(polling);
      setTimeout(showKvUse, KV_POLL_MS);
    },
  };
}
