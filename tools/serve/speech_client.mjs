// For check_speech_clients.py: speaks each sentence with OpenAI's client, and prints the answers in base64.

import OpenAI from "openai";

const [baseURL, apiKey, ...sentences] = process.argv.slice(1);
const client = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
const say = async (input) => {
  const request = { model: "gpt-4o-mini-tts", voice: "nova", input, instructions: "Be warm.", response_format: "opus" };
  return Buffer.from(await (await client.audio.speech.create(request)).arrayBuffer()).toString("base64");
};
console.log(JSON.stringify(await Promise.all(sentences.map(say))));
