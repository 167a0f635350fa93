// The conversation, and the controls that act on it.

import { CHAT_URL, modelName, streamChat } from "./api.js";
import { Composer } from "./composer.js";
import { curlCommand } from "./curl.js";
import { noteSizes } from "./pictures.js";
import { Reply } from "./reply.js";
import { explain, requestBody } from "./request.js";
import { sample } from "./sample.js";
import { pack, unpack } from "./session.js";
import { Settings } from "./settings.js";
import { deleteOldFiles, loadState, saveState } from "./storage.js";
import { Turn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const saved = loadState();
const settings = new Settings(saved?.settings);
const composer = new Composer($("composer"), releaseUnused);
let turns = [];
let running = null; // the AbortController of the request in progress
let serverWantsKey = false;

const turnControls = {
  curl: (turn) => curlCommand(CHAT_URL, requestBody(turn), serverWantsKey || settings.key !== ""),
  retry: (turn) =>
    run((signal) => {
      composer.withdraw(turn.draft);
      return ask(turn.draft, signal, turn);
    }),
};

/** A retry takes the place of the turn that it repeats, and so sees only the turns before that one. */
async function ask(draft, signal, repeated) {
  const place = repeated ? turns.indexOf(repeated) : turns.length;
  const history = turns.slice(0, place).filter((turn) => turn.counts);
  const reply = new Reply();
  const turn = new Turn({ draft, history, options: settings.options() }, reply, turnControls);
  turns[place] = turn;
  if (repeated) repeated.element.replaceWith(turn.element);
  else $("log").append(turn.element);
  if (turn === turns.at(-1)) $("scroller").scrollTop = $("scroller").scrollHeight;

  let frame;
  let failure;
  try {
    for await (const chunk of streamChat(requestBody(turn), settings.key, signal)) {
      if (chunk.media) noteSizes(turn.files, chunk.media);
      reply.add(chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => turn.render());
    }
  } catch (error) {
    failure = signal.aborted ? null : error;
    Object.assign(reply, failure ? { ending: "failed", error: explain(failure, turn) } : { ending: "stopped" });
  }
  turn.render();
  if (reply.model) showModel(reply.model);
  if (failure?.needsKey) {
    serverWantsKey = true;
    settings.askForKey();
  }
  // A message that was refused, or stopped before its answer, is likely to be changed before it is sent again.
  if ((failure?.isRefusal || signal.aborted) && !turn.counts && turns.includes(turn)) composer.restore(draft);
}

/** Runs one request at a time. */
async function run(request) {
  await restored;
  if (running || !settings.check()) return;
  settings.show(false);
  setRunning(new AbortController());
  try {
    await request(running.signal);
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  if (document.activeElement.matches("#send, #stop, .retry")) composer.text.focus(); // it is about to be out of use
  running = controller;
  $("send").disabled = Boolean(running);
  $("stop").hidden = !running;
}

function releaseUnused(files) {
  const used = new Set([composer, ...turns].flatMap(({ draft }) => draft.attachments.map(({ id }) => id)));
  for (const file of files) if (!used.has(file.id)) file.release();
}

/** A Hub id is shown whole, and a folder by its end. */
function showModel(name) {
  Object.assign($("model"), { textContent: name.split("/").slice(-2).join("/"), title: name });
}

async function findModel() {
  const key = settings.key;
  const found = await modelName(key).catch((error) => error);
  if (key !== settings.key) return; // the answer about the newer key is on its way
  serverWantsKey ||= Boolean(found.needsKey);
  settings.markKey(Boolean(found.needsKey));
  if (found instanceof Error) $("model").textContent = found.needsKey ? "Enter the API key" : found.message;
  else showModel(found);
}

/** Keeps the end of the conversation in view as it grows or its room shrinks, unless the user has scrolled up. */
function followGrowth(scroller, content) {
  let end = 0;
  const observer = new ResizeObserver(() => {
    if (scroller.scrollTop >= end - 40) scroller.scrollTop = scroller.scrollHeight;
    end = scroller.scrollHeight - scroller.clientHeight;
  });
  observer.observe(content);
  observer.observe(scroller);
}

async function restore() {
  if (saved) {
    const found = await unpack(saved, turnControls);
    turns = found.turns;
    $("log").append(...turns.map((turn) => turn.element));
    composer.resume(found.draft);
    if (found.lost.length) composer.notice.append(`The browser no longer has these files: ${found.lost.join(", ")}.`);
  }
  deleteOldFiles();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  run(async (signal) => {
    const draft = await composer.take();
    if (draft) await ask(draft, signal);
  });
};

$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};

// A double click acts once. Its second click would repeat the action, or hit a button that has moved under the pointer.
const ignoreSecondClick = (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
};
document.addEventListener("click", ignoreSecondClick, { capture: true });

$("clear").onclick = async () => {
  await restored;
  running?.abort();
  releaseUnused(turns.splice(0).flatMap((turn) => turn.draft.attachments));
  $("log").replaceChildren();
  composer.text.focus();
};

$("sample").onclick = () => {
  const { file, question } = sample();
  composer.text.value ||= question;
  composer.attach([file]);
};

$("key").onchange = findModel;
followGrowth($("scroller"), $("log"));
findModel();

const restored = restore()
  .catch((error) => console.warn("The saved chat could not be read.", error))
  .then(() => {
    // Not earlier, or an empty page would replace the chat. A phone may discard a hidden tab with no further event.
    window.onpagehide = document.onvisibilitychange = () => saveState({ ...pack(turns, composer.draft), settings });
  });
