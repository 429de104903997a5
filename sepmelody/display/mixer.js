// Plays several tracks in sample-accurate sync, at any speed and at their original pitch.
// It overlap-adds short, crossfaded grains, and reads each grain at the same offset in all tracks.

// player.py has the same two values.
const CHUNK_S = 10;
const OVERLAP_S = 0.25;

const MAX_CACHED_CHUNKS = 4; // the current one, the next, and those at the start of a loop
const GRAIN_S = 0.2;
const STRETCHED_GRAIN_S = 0.03;
const FADE_S = 0.015;
const SEARCH_RADIUS_S = 0.01; // covers one period at 50 Hz
const START_DELAY_S = 0.05; // a start time in the past would be late by a varying amount
const LOOKAHEAD_S = 0.6; // keeps playing while the main thread is busy
const GAIN_SMOOTHING_S = 0.004; // an instantaneous gain change would click

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Return the offset in `signal` with the highest normalized cross-correlation to `template`. */
function findBestOffset(template, signal) {
  let best = { offset: (signal.length - template.length) >> 1, score: 0 };
  for (let offset = 0; offset + template.length <= signal.length; offset++) {
    let product = 0;
    let energy = 1e-9;
    for (let i = 0; i < template.length; i += 4) {
      product += template[i] * signal[offset + i];
      energy += signal[offset + i] ** 2;
    }
    const score = product / Math.sqrt(energy);
    if (score > best.score) best = { offset, score };
  }
  return best.offset;
}

export class Mixer {
  #chunkCache = new Map();
  #gains = [];
  #playback; // the state of the latest call to play()

  /** `elements` are the page's audio chunks, in order within each track. */
  constructor(context, elements) {
    this.context = context;
    this.tracks = [];
    this.maxPeak = 1;
    for (const element of elements) {
      this.tracks[element.dataset.sound] ??= [];
      this.tracks[element.dataset.sound].push(element);
      this.maxPeak = Math.max(this.maxPeak, element.dataset.peak);
    }
    this.faders = this.tracks.map(() => new GainNode(context, { gain: 0 }));
    for (const fader of this.faders) fader.connect(context.destination);
  }

  /** The position in seconds that is audible now. */
  get position() {
    const { grains, speed, start } = this.#playback;
    const now = this.context.currentTime - (this.context.outputLatency ?? 0);
    const grain = grains.findLast(({ when }) => when <= now);
    return grain ? grain.position + Math.min(now - grain.when, grain.duration) * speed : start;
  }

  setGains(gains) {
    this.#gains = gains;
    for (const [index, { gain }] of this.faders.entries()) {
      gain.setTargetAtTime(gains[index] / this.maxPeak, this.context.currentTime, GAIN_SMOOTHING_S);
    }
  }

  /** Play from `start` to `end`, then repeat from any `loopStart`. Return false if interrupted. */
  async play({ start, end, loopStart, speed }) {
    this.stop();
    const { context } = this;
    const gates = this.faders.map((fader) => {
      const gate = new GainNode(context);
      gate.connect(fader);
      return gate;
    });
    const playback = { start, speed, gates, grains: [] };
    this.#playback = playback;
    const isCurrent = () => playback === this.#playback;
    let position = start;
    let when = 0; // on the context's clock
    while (position < end || loopStart !== undefined) {
      if (position >= end) position = loopStart;
      const chunk = await this.#decodeChunk(position);
      if (!isCurrent()) return false;
      // Prefetch the next chunk. A failure is reported when the chunk is needed.
      const nextPosition = position + 2 < end ? position + 2 : (loopStart ?? position);
      this.#decodeChunk(nextPosition).catch(() => {});
      if (when < context.currentTime + START_DELAY_S / 5)
        when = this.#roundToSample(context.currentTime + START_DELAY_S);
      const maxDuration = speed === 1 ? GRAIN_S : STRETCHED_GRAIN_S;
      const duration = this.#roundToSample(Math.min(maxDuration, (end - position) / speed));
      if (duration > 0) this.#scheduleGrain(playback, chunk, { position, when, duration });
      position = duration > 0 ? position + duration * speed : end;
      when += duration;
      while (when - context.currentTime > LOOKAHEAD_S && isCurrent()) await sleep(0.1);
    }
    while (context.currentTime < when && isCurrent()) await sleep(0.05);
    return isCurrent();
  }

  stop() {
    for (const gate of this.#playback?.gates ?? []) {
      gate.gain.setTargetAtTime(0, this.context.currentTime, GAIN_SMOOTHING_S);
      sleep(2 * LOOKAHEAD_S).then(() => gate.disconnect());
    }
    this.#playback = undefined;
  }

  #roundToSample(seconds) {
    return Math.round(seconds * this.context.sampleRate) / this.context.sampleRate;
  }

  /** Return each track's buffer that contains `position`, and their start time. LRU-cached. */
  #decodeChunk(position) {
    const index = Math.min(Math.floor(position / CHUNK_S), this.tracks[0].length - 1);
    const decodeTrack = async (elements) => {
      const { value, dataset } = elements[index];
      const bytes = await (await fetch(`data:;base64,${value}`)).arrayBuffer();
      return { buffer: await this.context.decodeAudioData(bytes), peak: Number(dataset.peak) };
    };
    const start = index * CHUNK_S - OVERLAP_S;
    const cache = this.#chunkCache;
    const chunk =
      cache.get(index) ??
      Promise.all(this.tracks.map(decodeTrack)).then((tracks) => ({ start, tracks }));
    cache.delete(index);
    cache.set(index, chunk);
    if (cache.size > MAX_CACHED_CHUNKS) cache.delete(cache.keys().next().value);
    return chunk;
  }

  #scheduleGrain(playback, chunk, grain) {
    const { when, duration } = grain;
    let offset = this.#roundToSample(grain.position - chunk.start);
    if (playback.speed !== 1) {
      // WSOLA: shift the grain to where it best continues the previous grain's fade-out.
      const region = this.#mixToMono(chunk, offset - SEARCH_RADIUS_S, 2 * SEARCH_RADIUS_S + FADE_S);
      const shift = playback.fadeOut
        ? findBestOffset(playback.fadeOut, region) / this.context.sampleRate
        : SEARCH_RADIUS_S;
      offset = this.#roundToSample(offset - SEARCH_RADIUS_S + shift);
      playback.fadeOut = this.#mixToMono(chunk, offset + duration, FADE_S);
    }
    for (const [index, { buffer, peak }] of chunk.tracks.entries()) {
      const source = new AudioBufferSourceNode(this.context, { buffer });
      const envelope = new GainNode(this.context, { gain: 0 });
      const fadeInEnd = when + Math.min(FADE_S, duration);
      envelope.gain.setValueAtTime(0, when).linearRampToValueAtTime(peak, fadeInEnd);
      envelope.gain.setValueAtTime(peak, when + duration);
      envelope.gain.linearRampToValueAtTime(0, when + duration + FADE_S);
      source.connect(envelope).connect(playback.gates[index]);
      source.onended = () => envelope.disconnect();
      source.start(when, offset, duration + FADE_S);
    }
    playback.grains = [...playback.grains.slice(-100), grain];
  }

  /** Return `duration` seconds of `chunk` from `offset`, mixed with the current gains. */
  #mixToMono(chunk, offset, duration) {
    const { sampleRate } = this.context;
    const mono = new Float32Array(Math.round(duration * sampleRate));
    const samples = new Float32Array(mono.length);
    for (const [index, { buffer }] of chunk.tracks.entries()) {
      const gain = this.#gains[index];
      for (let channel = 0; gain && channel < buffer.numberOfChannels; channel++) {
        buffer.copyFromChannel(samples, channel, Math.round(offset * sampleRate));
        for (let i = 0; i < mono.length; i++) mono[i] += gain * samples[i];
      }
    }
    return mono;
  }
}
