// The conversation, and the controls that act on it.

import { CHAT_URL, modelName, streamChat } from "./api.js";
import { Composer } from "./composer.js";
import { curlCommand } from "./curl.js";
import { Reply } from "./reply.js";
import { sample } from "./sample.js";
import { Turn } from "./turn.js";

const $ = (id) => document.getElementById(id);
const apiKey = () => $("key").value.trim();
const composer = new Composer($("composer"));
let turns = [];
let running = null; // the AbortController of the request in progress

function userMessage({ text, attachments }) {
  const parts = [...attachments.map(({ part }) => part), ...(text ? [{ type: "text", text }] : [])];
  return { role: "user", content: attachments.length ? parts : text };
}

function requestBody(history, draft) {
  const number = (id) => ($(id).value ? $(id).valueAsNumber : undefined);
  const earlier = history.flatMap((turn) => [userMessage(turn.draft), { role: "assistant", content: turn.reply.text }]);
  return {
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    skip_special_tokens: false, // boxes are written with them
    stream: true,
    stream_options: { include_usage: true },
    messages: [...earlier, userMessage(draft)],
  };
}

async function ask(draft, signal) {
  const history = turns.filter((turn) => turn.counts);
  const body = requestBody(history, draft);
  const files = [...history.flatMap((turn) => turn.draft.attachments), ...draft.attachments];
  const pictures = files.filter(({ kind }) => kind === "image");
  const reply = new Reply();
  const turn = new Turn(draft, reply, pictures, {
    curl: () => curlCommand(CHAT_URL, body, apiKey() !== ""),
    units: () => $("units").value,
  });
  turns.push(turn);
  $("log").append(turn.element);
  turn.render();
  $("scroller").scrollTop = $("scroller").scrollHeight;

  let frame;
  try {
    for await (const chunk of streamChat(body, apiKey(), signal)) {
      chunk.media?.forEach((size, index) => (files[index].size = size));
      reply.add(chunk);
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => turn.render());
    }
  } catch (error) {
    Object.assign(reply, signal.aborted ? { ending: "stopped" } : { ending: "failed", error: error.message });
  }
  turn.render();
  if (reply.model) showModel(reply.model);
  if (!turn.counts && turns.includes(turn)) composer.restore(draft);
}

function setRunning(controller) {
  if ([$("send"), $("stop")].includes(document.activeElement)) composer.text.focus(); // it is about to be hidden
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
}

/** A Hub id is shown whole, and a folder by its end. */
function showModel(name) {
  Object.assign($("model"), { textContent: name.split("/").slice(-2).join("/"), title: name });
}

function findModel() {
  modelName(apiKey()).then(showModel, (error) => ($("model").textContent = error.message));
}

/** Keeps the end of the conversation in view as it grows, unless the user has scrolled up. */
function followGrowth(scroller, content) {
  let height = 0;
  new ResizeObserver(() => {
    if (scroller.scrollTop + scroller.clientHeight >= height - 40) scroller.scrollTop = scroller.scrollHeight;
    height = scroller.scrollHeight;
  }).observe(content);
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  try {
    const draft = await composer.take();
    if (draft) await ask(draft, running.signal);
  } finally {
    setRunning(null);
  }
};

$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};

$("clear").onclick = () => {
  running?.abort();
  for (const file of turns.flatMap((turn) => turn.draft.attachments)) if (!composer.holds(file)) file.release();
  turns = [];
  $("log").replaceChildren();
  composer.text.focus();
};

$("sample").onclick = () => {
  const { file, question } = sample();
  composer.text.value ||= question;
  composer.attach([file]);
};

$("units").onchange = () => turns.forEach((turn) => turn.render());
$("key").onchange = findModel;
followGrowth($("scroller"), $("log"));
findModel();
