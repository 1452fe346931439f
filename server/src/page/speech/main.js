// The form, and a card for each thing that is spoken.

import { ask, send, signIn } from "./api.js";
import { make, showBeside } from "./dom.js";
import { Player } from "./player.js";

const DRAFT = "m3.speech";
const KEPT_FIELDS = ["text", "voice", "speed", "seed", "words"];
/** The controls that have other names in a request. */
const CONTROLS = { input: "text", ref_audio: "clip", ref_text: "words" };
/** Some half an hour of speech, all of which the page holds in memory. */
const MOST_CHARACTERS = 30_000;
/** As base64, it must fit in a request. */
const MOST_CLIP_BYTES = 23e6;
const RETRY_MS = 2000;
const TICK_MS = 100;
const DOUBLE_CLICK_MS = 500;

const $ = (selector, root = document) => root.querySelector(selector);
const form = $("#speech");
const fields = form.elements;
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

let sampleRate;
/** Only one card sounds at a time. */
let sounding;
/** Gives up the last request, if it is still under way, so that the next need not wait for it. */
let abandon;

const fault = (param, message) => Object.assign(new Error(message), { param });

/** With storage turned off or full, the page works and only forgets. */
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

function offerTags(tags) {
  const rows = new Map();
  for (const tag of tags) {
    const [kind, name] = tag.slice(2, -2).split(":");
    if (!rows.has(kind)) rows.set(kind, $("#tags").appendChild(make("div", { role: "group", ariaLabel: kind })));
    if (!rows.get(kind).firstChild) rows.get(kind).append(make("span", { textContent: kind }));
    const textContent = name.replaceAll("_", " ");
    rows.get(kind).append(make("button", { type: "button", className: "chip", textContent, onclick: () => insert(tag) }));
  }
}

/** Puts a tag before the word that the caret is in, in a way that can be undone. */
function insert(tag) {
  const { value, selectionStart: caret } = fields.text;
  const isInWord = /^[\p{Ll}\p{Lu}]/u.test(value.slice(caret));
  const inTag = /<\|[\w:-]*\|?$/.exec(value.slice(0, caret));
  const at = inTag?.index ?? (isInWord ? /[\p{Ll}\p{Lu}'’]*$/u.exec(value.slice(0, caret)).index : caret);
  fields.text.focus();
  fields.text.setSelectionRange(at, at);
  if (!document.execCommand("insertText", false, tag)) fields.text.setRangeText(tag, at, at, "end");
}

function showRecording() {
  $("#recording").hidden = $("#recording").disabled = fields.voice.value !== "";
}

function dataUrl(file) {
  if (file.size > MOST_CLIP_BYTES) throw fault("ref_audio", "The recording is over 23 MB. Cut a few sentences out of it.");
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(fault("ref_audio", "The recording cannot be read. Choose it again.")),
    });
    reader.readAsDataURL(file);
  });
}

async function request() {
  const { text, voice, speed, seed, clip, words } = fields;
  if (text.value.length > MOST_CHARACTERS) {
    throw fault("input", "The page takes up to 30,000 characters. For a longer text, use m3-run speak, or a job.");
  }
  return {
    input: text.value,
    speed: Number(speed.value || 1),
    seed: seed.value ? Number(seed.value) : crypto.getRandomValues(new Uint32Array(1))[0],
    response_format: "pcm",
    stream: true,
    ...(voice.value ? { voice: voice.value } : { ref_audio: await dataUrl(clip.files[0]), ref_text: words.value }),
  };
}

async function speak(body, player) {
  const card = $("#result").content.firstElementChild.cloneNode(true);
  const show = (status, text) => {
    card.dataset.status = status;
    $(".status", card).textContent = text;
  };
  $("h3", card).textContent = body.input.replace(/<\|[\w:-]+\|>/g, "").trim().slice(0, 200) || body.input;
  $(".facts", card).textContent = `${body.voice ?? "A recording"} · speed ${body.speed} · seed ${body.seed}`;
  $("#results").prepend(card);

  let reader;
  const request = new AbortController();
  const stop = () => {
    request.abort();
    player.silence();
  };
  $(".halt", card).onclick = abandon = stop;
  try {
    const response = await send("POST", "v1/audio/speech", body, { signal: request.signal });
    reader = response.body.getReader();
    $(".warnings", card).textContent = response.headers.get("x-warning") ?? "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      player.add(chunk.value);
      show("running", `Speaking, ${clock(player.seconds)}`);
    }
    show("done", "Done");
  } catch (error) {
    if (request.signal.aborted) {
      show("stopped", "Stopped");
    } else if (reader) {
      show("failed", "Failed");
      $(".error", card).textContent = "The speech broke off. What had come is kept.";
    } else {
      // A refusal is about the form, and leaves nothing to keep.
      card.remove();
      throw error;
    }
  }
  if (player.samples) offerFile(card, player, body.seed);
  while (player.ahead) await sleep(TICK_MS);
  $(".halt", card).hidden = true;
}

function offerFile(card, player, seed) {
  const url = URL.createObjectURL(player.wav());
  Object.assign($(".download", card), { href: url, download: `speech-${seed}.wav`, hidden: false });
  Object.assign($("audio", card), { src: url, hidden: false, onplay: (event) => hush(event.target) });
}

function hush(except) {
  sounding?.silence();
  for (const audio of document.querySelectorAll("audio")) if (audio !== except) audio.pause();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if ($("#speak").disabled) return;
  $("#speak").disabled = true;
  setTimeout(() => ($("#speak").disabled = false), DOUBLE_CLICK_MS);
  $("#problem").textContent = "";
  hush();
  abandon?.();
  const player = (sounding = new Player(sampleRate));
  try {
    await speak(await request(), player);
  } catch (error) {
    $("#problem").textContent = error.message;
    showBeside($("#problem"), fields[CONTROLS[error.param] ?? error.param]);
  }
  player.silence();
};
form.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
form.oninput = () => {
  const values = Object.fromEntries(KEPT_FIELDS.map((name) => [name, fields[name].value]));
  stored(() => sessionStorage.setItem(DRAFT, JSON.stringify(values)));
};
fields.voice.onchange = showRecording;
// Consent is one speaker's.
fields.clip.onchange = () => (fields.consent.checked = false);

async function connect() {
  await signIn();
  const [{ data: [model] }, { voices }] = await Promise.all([ask("GET", "v1/models"), ask("GET", "v1/audio/voices")]);
  sampleRate = model.sample_rate;
  const parts = model.notice.split("`");
  $("#terms").replaceChildren(...parts.map((textContent, index) => make(index % 2 ? "code" : "span", { textContent })));
  offerTags(model.tags);
  for (const { id, name, cloned } of voices) $(cloned ? "#cloned" : "#stock").append(new Option(name, id));
  fields.voice.value = [...voices.map(({ id }) => id), ""].includes(draft.voice) ? draft.voice : voices[0].id;
  showRecording();
  $("#connection").textContent = `Running on ${model.backend === "cpu" ? "the CPU" : "the GPU"}`;
  $("#connection").classList.remove("lost");
  $("#speak").disabled = false;
}

const draft = stored(() => JSON.parse(sessionStorage.getItem(DRAFT))) ?? {};
for (const name of KEPT_FIELDS) fields[name].value = draft[name] ?? fields[name].value;
while (!(await connect().then(() => true, () => false))) {
  $("#connection").textContent = "Reconnecting…";
  $("#connection").classList.add("lost");
  await sleep(RETRY_MS);
}
