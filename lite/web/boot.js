// Runs in each of JupyterLite's pages, before the application starts. The build appends the files in boot/, each in a
// block of its own, and they share the names below.
//
// A name with an underscore is private to the pinned JupyterLite. tests/e2e fails if a new version moves one.

const root = new URL(".", import.meta.url);

// JupyterLite sets `window.jupyterapp` just before it starts the application.
const application = new Promise((resolve) => {
  Object.defineProperty(window, "jupyterapp", {
    configurable: true,
    set(app) {
      Object.defineProperty(window, "jupyterapp", { value: app, writable: true });
      resolve(app);
    },
  });
});

// Replaces a method with `wrapper`, which gets the usual method before the call's own arguments.
function wrap(owner, name, wrapper) {
  const usual = owner[name].bind(owner);
  owner[name] = (...args) => wrapper(usual, ...args);
}

// Calls `prepare` with each kernel that starts or restarts, and with the object that manages all kernels.
async function onEachKernel(prepare) {
  const client = (await application).serviceManager.kernels._kernelAPIClient;
  client.changed.connect((_, { type, newValue }) => type === "add" && prepare(newValue, client));
}

// The sessions of the open notebooks and consoles that use a kernel.
function sessionsOf(kernelId) {
  const sessions = [...jupyterapp.shell.widgets("main")].map((widget) => widget.sessionContext);
  return sessions.filter((context) => context?.session?.kernel?.id === kernelId);
}

let offers = 0;

// Shows a message in the corner, with one button, and gives a function that takes it away.
async function offer(message, label, callback, autoClose = false) {
  const { commands } = jupyterapp;
  const commandId = `linmat:offer-${++offers}`;
  commands.addCommand(commandId, { execute: callback });
  const options = { autoClose, actions: [{ label, commandId, displayType: "accent" }] };
  const id = await commands.execute("apputils:notify", { message, type: "warning", options });
  return () => commands.execute("apputils:dismiss-notification", { id });
}
