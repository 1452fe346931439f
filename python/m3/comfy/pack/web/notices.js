// Shows m3's notices in the page, since few people watch ComfyUI's console.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const LIFE_MS = 20000;
const showing = new Set();

app.registerExtension({
  name: "m3.notices",
  setup() {
    api.addEventListener("m3.notice", ({ detail: { message } }) => {
      if (showing.has(message)) return;
      showing.add(message);
      setTimeout(() => showing.delete(message), LIFE_MS);
      app.extensionManager.toast.add({ severity: "info", summary: "m3", detail: message, life: LIFE_MS });
    });
  },
});
