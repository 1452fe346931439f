// One stream of the server's events for all tabs, as a browser opens only six connections to a server.
// It runs as a shared worker, or inside a tab where there are none.

const ports = new Set();
let source;

const tell = (type, data) => ports.forEach((port) => port.postMessage({ type, data }));

function drop() {
  source?.close();
  source = null;
  tell("lost");
  ports.clear();
}

function listen(port) {
  ports.add(port);
  if (source?.readyState === EventSource.OPEN) port.postMessage({ type: "open" });
  if (source) return;
  source = new EventSource("v1/events");
  for (const type of ["open", "job", "deleted"]) source.addEventListener(type, (event) => tell(type, event.data));
  source.onerror = drop;
}

function leave(port) {
  ports.delete(port);
  if (!ports.size) drop();
}

export function attach(port) {
  port.onmessage = ({ data }) => ({ listen, leave, drop })[data](port);
}

globalThis.onconnect = (event) => attach(event.ports[0]);
