// Talking to the server. Addresses are relative, so that the page works under a proxy's prefix too.
// The speech page loads this file too, so it imports nothing.

const KEY = "m3.key";
const SESSION = "v1/session";
/** What a server takes as its key. A browser refuses to send a header with much else. */
const isKey = (text) => /^[!-~]+$/.test(text);

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // With storage turned off, the key lasts until a reload.
}

/** Seeds have 64 bits and JavaScript's numbers 53, so a long one is held as text. */
export const parse = (json) => JSON.parse(json.replace(/("(?:noise_)?seed": ?)(\d{16,})/g, '$1"$2"'));
const stringify = (body) => JSON.stringify(body).replace(/("(?:noise_)?seed":)"0*(\d+)"/g, "$1$2");

/** Rejects as a request does that gets no answer, or only part of one. */
export function unreachable() {
  throw Object.assign(new Error("The server cannot be reached."), { status: 0 });
}

/**
 * Sends a request, and gives its response. It waits for the user if the server wants another key. Throws the server's
 * own message, with the `status` and any `param`.
 */
export async function send(method, path, body, { signal, headers: more } = {}) {
  const headers = { "Content-Type": "application/json", ...more, ...(isKey(key) && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, signal, body: body && stringify(body) }).catch(unreachable);
  if (response.status === 401 && path !== SESSION) {
    await signIn();
    return send(method, path, body, { signal, headers: more });
  }
  if (response.ok) return response;
  const problem = (await response.json().catch(() => null))?.error;
  const message = problem?.message ?? `The server could not do that (error ${response.status}).`;
  throw Object.assign(new Error(message), { status: response.status, param: problem?.param });
}

export const ask = async (...request) => parse(await (await send(...request)).text().catch(unreachable));

async function askForKey(complaint) {
  const dialog = document.querySelector("#sign-in");
  const input = dialog.querySelector("input");
  const error = dialog.querySelector(".error") ?? Object.assign(document.createElement("p"), { className: "error" });
  error.setAttribute("role", "alert");
  dialog.querySelector("button").before(error);
  dialog.querySelector("form").noValidate = true;
  error.textContent = complaint;
  input.oninput = () => (error.textContent = "");
  input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return input.value.trim();
}

let signingIn;
/** Asks for the API key until the server takes it. That sets the cookie which audio and events need. */
export const signIn = () => (signingIn ??= findKey().finally(() => (signingIn = null)));

async function findKey() {
  for (let wrong = "The server's key has changed."; ; wrong = "That is not this server's key.") {
    try {
      return await send("POST", SESSION);
    } catch (error) {
      if (error.status !== 401) throw error;
    }
    const foreign = "A key has only Latin letters, digits and punctuation. Check your keyboard's language.";
    key = await askForKey(!key ? "" : isKey(key) ? wrong : foreign);
    try {
      sessionStorage.setItem(KEY, isKey(key) ? key : "");
    } catch {
      // As above.
    }
  }
}
