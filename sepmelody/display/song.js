// The faders, loop controls and keyboard shortcuts of player.html.

import { bindCursors } from "./playback_cursor.js";
import { formatTime, Player } from "./player.js";

const MIN_LOOP_S = 0.25;
const SEEK_STEP_S = 5;

const song = JSON.parse(document.querySelector("[data-song]").dataset.song);
const form = document.querySelector(".player");
const player = new Player(form, document);
const { fader, solo, speed, loop, loopStart, loopEnd, span, firstBar, lastBar } = form.elements;
const loopRange = { start: 0, end: player.duration };

function updateGains() {
  const soloIndex = [...solo].findIndex((checkbox) => checkbox.checked);
  const isAudible = (index) => soloIndex < 0 || soloIndex === index;
  player.gains = [...fader].map((slider, index) => (isAudible(index) ? slider.value : 0));
}

function setLoopRange(start, end, isEnabled = true) {
  loopRange.end = Math.min(Math.max(end, start + MIN_LOOP_S), player.duration);
  loopRange.start = Math.max(Math.min(start, loopRange.end - MIN_LOOP_S), 0);
  span.value = `${formatTime(loopRange.start)} to ${formatTime(loopRange.end)}`;
  player.loop = isEnabled ? { ...loopRange } : undefined;
}

function startLoop(start, end) {
  setLoopRange(start, end);
  player.seek(loopRange.start);
}

/** If only one of the two fields is set, loop that bar. */
function loopBars() {
  const fields = [firstBar, lastBar].filter((field) => field.value && field.reportValidity());
  const bars = fields.map((field) => field.valueAsNumber);
  if (!bars.length) return;
  startLoop(song.bars[Math.min(...bars) - 1], song.bars[Math.max(...bars)] ?? player.duration);
}

function changeSpeed(steps) {
  speed.selectedIndex = Math.min(Math.max(speed.selectedIndex + steps, 0), speed.length - 1);
  player.seek(player.position);
}

const KEY_BINDINGS = {
  " ": () => player.togglePlayback(),
  arrowleft: () => player.seek(player.position - SEEK_STEP_S),
  arrowright: () => player.seek(player.position + SEEK_STEP_S),
  home: () => player.seek(player.loop?.start ?? 0),
  "-": () => changeSpeed(-1),
  "+": () => changeSpeed(1),
  "=": () => changeSpeed(1),
  "[": () => loopStart.click(),
  "]": () => loopEnd.click(),
  l: () => loop.click(),
  1: () => solo[0].click(),
  2: () => solo[1].click(),
};

/** Return whether the focused `control` has a native action for `key`. */
function handlesKey(control, key) {
  if (key === " ") return control.matches("button, summary, [type=checkbox]");
  if (key.length > 1) return control.matches("[name=fader], [type=number]");
  return control.matches("[type=number]") && /\d/.test(key);
}

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  // Many layouts type a bracket with Alt or AltGr, which Windows reports as Ctrl and Alt.
  const isShortcut = event.metaKey || (event.altKey ? !"[]".includes(key) : event.ctrlKey);
  if (!KEY_BINDINGS[key] || isShortcut || handlesKey(event.target, key)) return;
  event.preventDefault();
  KEY_BINDINGS[key]();
});
// Release the focus after a mouse click, so that the space bar still toggles playback.
addEventListener("click", ({ target, detail }) => {
  if (detail && target.matches("button, [type=checkbox]")) target.blur();
});

for (const slider of fader) slider.addEventListener("input", updateGains);
for (const checkbox of solo) {
  checkbox.addEventListener("change", () => {
    for (const other of solo) other.checked &&= other === checkbox;
    updateGains();
  });
}
loop.addEventListener("change", () => setLoopRange(loopRange.start, loopRange.end, loop.checked));
loopStart.addEventListener("click", () => {
  const { position } = player;
  setLoopRange(position, loopRange.end > position + MIN_LOOP_S ? loopRange.end : player.duration);
});
loopEnd.addEventListener("click", () => {
  const { position } = player;
  startLoop(loopRange.start < position ? loopRange.start : 0, position);
});
for (const field of [firstBar, lastBar]) field?.addEventListener("change", loopBars);
player.addEventListener("time", () => {
  loop.checked = Boolean(player.loop);
});

bindCursors(player, song, startLoop);
updateGains();
setLoopRange(0, player.duration, false);
