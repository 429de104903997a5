// Shows the playback position in the melody plot, the lyrics and the score. A click on each seeks.

const MIN_DRAG_PX = 8; // a shorter drag is a click
const LYRIC_LEAD_S = 1.5; // a line scrolls into view this long before its onset
const NARROW_SCREEN = matchMedia("(max-width: 600px)");

/** Return the index of the last of the sorted `times` that is at most `position`, or -1. */
function findLastIndex(times, position) {
  let [low, high] = [0, times.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (times[middle] <= position + 1e-3) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Return a function that moves the class "current" to an element, and returns whether it moved. */
function createHighlighter() {
  let current;
  return (element) => {
    if (element === current) return false;
    current?.classList.remove("current");
    element?.classList.add("current");
    current = element;
    return true;
  };
}

function bindMelody(player, panel, startLoop) {
  const selectors = ["svg", ".playhead", ".loop-region"];
  const [plot, playhead, loopRegion] = selectors.map((selector) => panel.querySelector(selector));
  const scale = Number(panel.dataset.scale); // pixels per second
  const getTime = (event) => (event.clientX - plot.getBoundingClientRect().left) / scale;
  let dragStart;
  plot.addEventListener("pointerdown", (event) => {
    dragStart = { x: event.clientX, time: getTime(event) };
    plot.setPointerCapture(event.pointerId);
  });
  plot.addEventListener("click", (event) => {
    const times = [dragStart?.time ?? getTime(event), getTime(event)];
    const isDrag = Math.abs(event.clientX - dragStart?.x) > MIN_DRAG_PX;
    if (isDrag) startLoop(...times.sort((a, b) => a - b));
    else player.seek(times[0]);
    dragStart = undefined;
  });

  let previousX = 0;
  player.addEventListener("time", () => {
    const [x, { start = 0, end = 0 } = {}] = [player.position * scale, player.loop];
    playhead.style.translate = `${x}px`;
    loopRegion.style.cssText = `left: ${start * scale}px; width: ${(end - start) * scale}px`;
    // Scroll a page at a time. If the user has scrolled away, resume only after a seek.
    const isVisible = (offset) =>
      offset >= panel.scrollLeft && offset < panel.scrollLeft + 0.9 * panel.clientWidth;
    const shouldFollow = isVisible(previousX) || Math.abs(x - previousX) > scale / 2;
    if (shouldFollow && !isVisible(x)) panel.scrollLeft = x - 0.1 * panel.clientWidth;
    previousX = x;
  });
}

function bindLyrics(player, panel) {
  const words = [...panel.querySelectorAll("[data-onset]")];
  const onsets = words.map((word) => Number(word.dataset.onset));
  const [highlightWord, highlightLine] = [createHighlighter(), createHighlighter()];
  let previousTop;
  panel.addEventListener("click", ({ target }) => {
    if (target.dataset.onset) player.seek(Number(target.dataset.onset));
  });
  player.addEventListener("time", () => {
    const { position } = player;
    const index = findLastIndex(onsets, position);
    const isActive = position < words[index]?.dataset.offset;
    const isNextDue = !isActive && onsets[index + 1] - position < LYRIC_LEAD_S;
    const anchor = words[Math.max(index + isNextDue, 0)];
    highlightWord(isActive ? words[index] : undefined);
    highlightLine(anchor?.parentElement);
    if (anchor && anchor.offsetTop !== previousTop) {
      previousTop = anchor.offsetTop;
      panel.scrollTo({ top: anchor.offsetTop - words[0].offsetTop });
    }
  });
}

/** Span the note's system vertically, in percentages of `score` so that it may be resized. */
function getCursorStyle(note, score) {
  const elements = [note.querySelector(".notehead"), note.closest(".system"), score];
  const [head, system, bounds] = elements.map((element) => element.getBoundingClientRect());
  const scaleX = (pixels) => `${(100 * pixels) / bounds.width}%`;
  const scaleY = (pixels) => `${(100 * pixels) / bounds.height}%`;
  return `left: ${scaleX(head.x - bounds.x - head.width / 2)}; width: ${scaleX(2 * head.width)};
    top: ${scaleY(system.y - bounds.y)}; height: ${scaleY(system.height)}`;
}

function bindScore(player, score, cues) {
  const onsets = cues.map(([, onset]) => onset);
  const onsetById = new Map(cues);
  const highlightNote = createHighlighter();
  const cursor = Object.assign(document.createElement("div"), { className: "cursor" });
  const renderScore = () => {
    const template = document.getElementById(NARROW_SCREEN.matches ? "narrow" : "wide");
    score.replaceChildren(template.content.cloneNode(true), cursor);
  };
  renderScore();
  NARROW_SCREEN.addEventListener("change", renderScore);

  score.addEventListener("click", ({ clientX: x, clientY: y }) => {
    const getDistance = (note) => {
      const { left, right, top, bottom } = note.getBoundingClientRect();
      return Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0));
    };
    const notes = [...score.querySelectorAll(".note")].filter((note) => onsetById.has(note.id));
    const [nearest] = notes.map((note) => [getDistance(note), note]).sort(([a], [b]) => a - b);
    if (nearest) player.seek(onsetById.get(nearest[1].id));
  });

  let previous = {};
  player.addEventListener("time", () => {
    const note = document.getElementById(cues[findLastIndex(onsets, player.position)]?.[0]);
    if (highlightNote(note)) cursor.style.cssText = note ? getCursorStyle(note, score) : "";
    // Scroll only for a new system or when playback starts, so that the user can read ahead.
    const system = note?.closest(".system");
    const hasStarted = player.isPlaying && !previous.isPlaying;
    if (system !== previous.system || hasStarted) scrollToSystem(system);
    previous = { system, isPlaying: player.isPlaying };
  });
}

/** Scroll so that `system` and the next one are visible below the header. */
function scrollToSystem(system) {
  if (!system) return scrollTo({ top: 0 });
  const header = document.querySelector("header");
  const inset = getComputedStyle(header).position === "sticky" ? header.offsetHeight : 0;
  const { top, bottom, height } = system.getBoundingClientRect();
  if (top < inset || bottom + height > innerHeight) scrollBy({ top: top - inset - 12 });
}

/** `startLoop(start, end)` is called when the user drags over the melody plot. */
export function bindCursors(player, { cues }, startLoop) {
  const selectors = [".melody", ".words", "main"];
  const [melody, lyrics, score] = selectors.map((selector) => document.querySelector(selector));
  bindMelody(player, melody, startLoop);
  if (lyrics) bindLyrics(player, lyrics);
  if (score) bindScore(player, score, cues);
}
