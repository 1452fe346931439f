// Plays 16-bit mono samples as they arrive. An audio element would wait for many seconds of them first.

/** How far ahead of the clock the samples start, at first and after a gap. */
const LEAD_SECONDS = 0.15;

export class Player {
  /** Make it while handling a click or a key, or the browser keeps it silent. */
  constructor(rate) {
    this.rate = rate;
    this.context = new AudioContext({ sampleRate: rate });
    this.chunks = [];
    this.samples = 0;
    this.end = 0;
    this.isSilent = false;
    /** A chunk may end in the middle of a sample. */
    this.odd = new Uint8Array();
  }

  get seconds() {
    return this.samples / this.rate;
  }

  /** The seconds that have arrived and have not been heard yet. */
  get ahead() {
    return this.isSilent ? 0 : Math.max(0, this.end - this.context.currentTime);
  }

  add(chunk) {
    const bytes = new Uint8Array(this.odd.length + chunk.length);
    bytes.set(this.odd);
    bytes.set(chunk, this.odd.length);
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    this.odd = bytes.slice(samples.byteLength);
    this.chunks.push(samples);
    this.samples += samples.length;
    if (!samples.length || this.isSilent) return;

    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.context, { buffer });
    source.connect(this.context.destination);
    if (!this.ahead) this.end = Math.ceil((this.context.currentTime + LEAD_SECONDS) * this.rate) / this.rate;
    source.start(this.end);
    this.end += buffer.duration;
  }

  silence() {
    if (!this.isSilent) this.context.close();
    // In Firefox, the context's own state changes only later.
    this.isSilent = true;
  }

  /** All that has arrived, as a file. */
  wav() {
    const bytes = 2 * this.samples;
    const format = [new Uint32Array([16]), new Uint16Array([1, 1]), new Uint32Array([this.rate, 2 * this.rate]), new Uint16Array([2, 16])];
    const parts = ["RIFF", new Uint32Array([36 + bytes]), "WAVEfmt ", ...format, "data", new Uint32Array([bytes])];
    return new Blob([...parts, ...this.chunks], { type: "audio/wav" });
  }
}
