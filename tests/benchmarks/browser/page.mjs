// Takes calls from the host, one at a time, and hands each to a worker that holds the contender's module.
let worker = null;
let loaded = null;
let answer = "";

for (;;) {
  const request = await (await fetch("/exchange", { method: "POST", body: answer })).json();
  if (request.module !== loaded) {
    worker?.terminate();
    worker = new Worker("/bench/worker.mjs", { type: "module" });
    loaded = request.module;
  }
  const reply = await new Promise((resolve) => {
    worker.onmessage = (event) => resolve(event.data);
    worker.onerror = (event) => resolve({ error: event.message ?? "the worker did not load" });
    worker.postMessage(request);
  });
  // An error may leave a library in any state, so its next call gets a new worker.
  if ("error" in reply && !reply.recovers) loaded = null;
  answer = JSON.stringify(reply, (_, value) => (ArrayBuffer.isView(value) ? Array.from(value) : value));
}
