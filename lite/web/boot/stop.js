// Stop. JupyterLite only drops the cells that wait, so this interrupts the one that runs, or else offers a restart.
// lite/startup/interrupts.py is the kernel's side.

const SIGINT = 2;
const PATIENCE_MS = 1500;
const STUCK = "This cell cannot be interrupted. Restarting Python stops it: your text is kept, and variables are lost.";

// Each kernel's way to interrupt it, by its id.
const stoppers = new Map();

onEachKernel((kernel) => {
  // A busy worker reads no messages, but Python looks at shared memory. A page has that only under COOP and COEP.
  const signals = crossOriginIsolated ? new Uint8Array(new SharedArrayBuffer(1)) : null;
  // A kernel that does not start says so itself.
  if (signals) kernel.ready.then(() => kernel._worker.postMessage({ linmat: "signals", signals }), () => {});

  // The cell that is running, with the function that withdraws its offer of a restart.
  let cell = null;
  function end() {
    cell?.withdraw?.();
    cell = null;
  }
  kernel.disposed.connect(end);
  wrap(kernel, "executeRequest", (execute, content) => {
    cell = {};
    return execute(content).finally(end);
  });

  stoppers.set(kernel.id, async () => {
    const stopped = cell;
    if (!stopped) return;
    if (signals) signals[0] = SIGINT;
    kernel._worker.postMessage({ linmat: "stop" });

    await new Promise((go) => setTimeout(go, PATIENCE_MS));
    if (cell !== stopped) return;
    stopped.withdraw?.();
    stopped.withdraw = await offer(STUCK, "Restart", () => sessionsOf(kernel.id)[0]?.restartKernel());
    if (cell !== stopped) stopped.withdraw();
  });
});

application.then(({ serviceManager }) => {
  wrap(serviceManager.kernels._kernelAPIClient, "interrupt", async (dropWaitingCells, id) => {
    await dropWaitingCells(id);
    stoppers.get(id)();
  });
});
