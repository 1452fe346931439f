// Queues a job once, however often it has to be sent.

import { ask } from "./api.js";
import { ofTab, token } from "./storage.js";

const UNANSWERED = "m3.unanswered";
const [TRIES, PAUSE_MS] = [3, 500];
/** No answer, or a proxy's that the server gave none. */
const LOST = [0, 502, 504];

/** It lasts until a job is known to be queued. The server knows a job by the key and the fields together. */
let key = ofTab.get(UNANSWERED);

export async function submit(path, fields) {
  ofTab.set(UNANSWERED, (key ??= token()));
  const headers = { "Idempotency-Key": key };
  for (let tries = 1; ; tries++) {
    try {
      const job = await ask("POST", path, fields, { headers });
      key = null;
      ofTab.remove(UNANSWERED);
      return job;
    } catch (error) {
      if (!LOST.includes(error.status) || tries === TRIES) throw error;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }
}
