// Connects to the server, keeps connected, and says so when it is not.

import { ask, parse, signIn } from "./api.js";
import { emit, find, write } from "./dom.js";
import { attach } from "./hub.js";
import { forgive, plainly } from "./problems.js";

const RETRY_MS = 1000;
/** How often the server is asked how it is, and how long it may take before it counts as slow, and as gone. */
const [PULSE_MS, SLOW_MS, GONE_MS] = [2000, 3000, 20000];
/** How long the error of a single failed request stays, though the server answers again. */
const READING_MS = 10000;
const LOST = "The server cannot be reached. Your text is safe here, and the page keeps trying.";
const SLOW = "The server is not answering. The page keeps trying.";

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
let isShared = "SharedWorker" in globalThis;
let port;
let isConnected = false;

function warn(words, isOffline = Boolean(words)) {
  write(find("#outage"), words);
  if (document.body.classList.contains("offline") === isOffline) return;
  document.body.classList.toggle("offline", isOffline);
  emit("offline", isOffline);
}

function openPort(lose) {
  if (!isShared) {
    const { port1, port2 } = new MessageChannel();
    attach(port2);
    return port1;
  }
  const worker = new SharedWorker("hub.js", { type: "module" });
  worker.onerror = () => {
    isShared = false;
    lose();
  };
  return worker.port;
}

/** Follows the server's events until they break off. Gives whether they did, and the tab did not just step back. */
async function follow(listener) {
  await signIn();
  const [model] = (await ask("GET", "v1/models")).data;
  await listener.model(model);
  const ended = new AbortController();
  const { signal } = ended;
  return new Promise((resolve, reject) => {
    const open = async () => {
      // Events tell only of changes, so the list must be read after they have begun.
      await listener.reload();
      if (signal.aborted) return;
      isConnected = true;
      write(find("#connection"), `Running on ${model.backend === "cpu" ? "the CPU" : "the GPU"}`);
      warn("");
      forgive("connection");
      emit("connected");
    };
    port = openPort(reject);
    port.onmessage = ({ data: { type, data } }) => {
      if (type === "open") open().catch(reject);
      else if (type === "lost") reject();
      else listener[type](parse(data));
    };
    port.postMessage("listen");
    addEventListener("pagehide", resolve, { signal });
    // With no worker to share, only the tabs that are in view hold a connection.
    document.addEventListener("visibilitychange", () => !isShared && document.hidden && resolve(), { signal });
  }).finally(() => {
    isConnected = false;
    ended.abort();
    port?.postMessage("leave");
    port?.close();
  });
}

/** A server that hangs, or a network that drops, breaks no stream. Only a question shows it. */
async function takePulse() {
  const slow = setTimeout(() => isConnected && warn(SLOW), SLOW_MS);
  try {
    const { reason } = await (await fetch("health", { signal: AbortSignal.timeout(GONE_MS) })).json();
    if (!isConnected) return;
    warn(reason ? `Songs have to wait. ${plainly(reason)}` : "", false);
    forgive("connection", READING_MS);
  } catch {
    if (isConnected) port.postMessage("drop");
  } finally {
    clearTimeout(slow);
  }
}

async function watch() {
  for (;;) {
    await pause(PULSE_MS);
    if (isConnected && !document.hidden) await takePulse();
  }
}

/** `listener` has `model`, `reload`, and a method for each of the server's events. */
export async function connect(listener) {
  watch();
  for (;;) {
    if (isShared || !document.hidden) {
      await follow(listener).catch(() => {
        write(find("#connection"), "Reconnecting…");
        warn(LOST);
      });
    }
    await pause(RETRY_MS);
  }
}
