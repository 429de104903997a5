// The transport controls of every player: play, position, clock and speed.

import { Mixer } from "./mixer.js";

let sharedContext; // created on the first click, because browsers block autoplay
let activePlayer; // only one player of a page plays at a time

/** Dispatches a "time" event whenever its position may have changed. */
export class Player extends EventTarget {
  isPlaying = false;
  #gains = [];
  #loop;
  #mixer;
  #animationFrame;

  /** `form` contains the controls, and `root` contains the audio chunks. */
  constructor(form, root = form) {
    super();
    this.root = root;
    this.controls = form.elements;
    this.clockOffset = Number(form.dataset.start ?? 0);
    const { play, position, speed } = this.controls;
    this.duration = Number(position.max);
    play.addEventListener("click", () => this.togglePlayback());
    position.addEventListener("input", () => this.seek(position.valueAsNumber));
    speed.addEventListener("change", () => this.seek(this.position));
    this.#showPosition(position.valueAsNumber);
  }

  get position() {
    return this.isPlaying ? this.#mixer.position : this.controls.position.valueAsNumber;
  }

  /** One linear gain per track. */
  set gains(gains) {
    this.#gains = gains;
    this.#mixer?.setGains(gains);
  }

  /** {start, end} in seconds, or undefined. Playback may begin before `start`. */
  get loop() {
    return this.#loop;
  }

  set loop(loop) {
    const { position } = this;
    this.#loop = loop;
    this.seek(loop && position >= loop.end ? loop.start : position);
  }

  togglePlayback() {
    if (this.isPlaying) this.pause();
    else this.#play(this.position < this.duration ? this.position : 0);
  }

  pause(seconds = this.position) {
    this.isPlaying = false;
    this.#mixer.stop();
    this.controls.play.textContent = "Play";
    this.#showPosition(seconds);
  }

  /** Seeking past the end of the loop clears the loop. */
  seek(seconds) {
    const position = Math.min(Math.max(seconds, 0), this.duration);
    if (position > this.#loop?.end) this.#loop = undefined;
    if (this.isPlaying) this.#play(position);
    else this.#showPosition(position);
  }

  async #play(start) {
    if (activePlayer !== this && activePlayer?.isPlaying) activePlayer.pause();
    activePlayer = this;
    if (navigator.audioSession) navigator.audioSession.type = "playback"; // or iOS may mute it
    sharedContext ??= new AudioContext();
    sharedContext.resume();
    this.#mixer ??= new Mixer(sharedContext, this.root.querySelectorAll("data[data-sound]"));
    this.#mixer.setGains(this.#gains);
    const { start: loopStart, end = this.duration } = this.#loop ?? {};
    const hasEnded = this.#mixer.play({ start, end, loopStart, speed: +this.controls.speed.value });
    this.isPlaying = true;
    this.controls.play.textContent = "Pause";
    this.#showPosition(start);
    try {
      if (await hasEnded) this.pause(0);
    } catch (error) {
      this.pause();
      this.controls.clock.value = `Cannot play: ${error.message}`;
    }
  }

  #showPosition(seconds) {
    const { position, clock } = this.controls;
    position.value = seconds;
    const text = formatTime(this.clockOffset + seconds);
    if (clock.value !== text) {
      clock.value = text;
      position.ariaValueText = text;
    }
    this.dispatchEvent(new Event("time"));
    cancelAnimationFrame(this.#animationFrame);
    if (this.isPlaying)
      this.#animationFrame = requestAnimationFrame(() => this.#showPosition(this.position));
  }
}

export function formatTime(seconds) {
  const tenths = Math.floor(10 * seconds + 1e-6);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}
