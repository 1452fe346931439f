// Texts to try.

export const EXAMPLES = {
  Folk: {
    caption: "Slow indie folk in a major key, 74 BPM. Fingerpicked guitar, upright bass, a warm female voice up close.",
    lyrics: `[verse]
Paper boats along the gutter
Carry off the afternoon
[chorus]
Leave the porch light on for me
I am only one street from the sea`,
  },
  Synth: {
    caption: `Global Metadata
Basic Attributes: bpm is 126. key is A, and scale is minor. Fast synth-pop.
Global Emotional Progression: Tense and clipped in the verse, wide open in the chorus.
Sonics & Production Profile: Gated drums, glassy pads, a long bright reverb.
Vocal Details
Vocal Gender & Timbre: Singer A (Male), a cool tenor.
Vocal Style: Doubled an octave up in the chorus.
Arrangement
Primary: Arpeggiated bass throughout.
Secondary: Pads from the first chorus.
Groove & Foundation Progression: Four on the floor, with claps in the chorus.`,
    lyrics: `[verse]
Last tram humming through the rain
Your number fading on my hand
[chorus]
Hold the signal, hold the line
Every red light turns in time`,
  },
  Piano: { caption: "A slow nocturne in a minor key for felt piano and cello. No vocals, a small wooden room." },
};
