// Runs in each of JupyterLite's pages, before the application starts.

const root = new URL(".", import.meta.url);

// Notebooks that the site used to have, and those that took their place.
const SUCCESSORS = new Map([
  ["01-first-steps.ipynb", "01-start-here.ipynb"],
  ["02-conformance.ipynb", "07-check-this-device.ipynb"],
]);

// Under COOP and COEP the kernel talks through coincident, which calls `then` on the result of Atomics.waitAsync.
// That is a string, not a promise, when the wait is over already, and the cell would hang.
function promiseEveryWait() {
  const { waitAsync } = Atomics;
  if (!waitAsync) return;
  Atomics.waitAsync = (...args) => {
    const result = waitAsync(...args);
    return result.async ? result : { async: true, value: Promise.resolve(result.value) };
  };
}

// These files keep their address from build to build, and a host may let the browser reuse them without asking.
function revalidateChangingFiles() {
  const changing = /^(jupyter-lite\.json$|api\/contents\/|files\/)/;
  const { fetch } = window;
  window.fetch = (resource, options) => {
    const address = new URL(resource?.url ?? resource, location).href;
    const ask = address.startsWith(root.href) && changing.test(address.slice(root.href.length));
    return fetch(resource, ask ? { cache: "no-cache", ...options } : options);
  };
}

// Whether the visitor has a copy of their own. The names are JupyterLite's.
function isStored(path) {
  return new Promise((resolve) => {
    const opening = indexedDB.open(`JupyterLite Storage - ${root.pathname}`);
    // There is no storage yet, and making it is left to JupyterLite.
    opening.onupgradeneeded = () => opening.transaction.abort();
    opening.onerror = () => resolve(false);
    opening.onsuccess = () => {
      const storage = opening.result;
      if (storage.objectStoreNames.contains("files")) {
        const counting = storage.transaction("files").objectStore("files").count(path);
        counting.onsuccess = counting.onerror = () => resolve(counting.result > 0);
      } else {
        resolve(false);
      }
      storage.close();
    };
  });
}

async function followOldAddress() {
  const address = new URL(location);
  const path = address.searchParams.get("path");
  if (!SUCCESSORS.has(path) || (await isStored(path))) return;
  address.searchParams.set("path", SUCCESSORS.get(path));
  history.replaceState(null, "", address);
}

// The file browser would cover most of a phone's screen.
async function makeRoomOnPhones() {
  if (innerWidth > 760 || document.body.dataset.notebook !== "lab") return;
  while (!window.jupyterapp?.shell.currentWidget?.context?.isReady) await new Promise((go) => setTimeout(go, 100));
  await jupyterapp.restored;
  jupyterapp.shell.collapseLeft();
  if (jupyterapp.shell.isSideTabBarVisible("right")) jupyterapp.shell.toggleSideTabBarVisibility("right");
}

promiseEveryWait();
revalidateChangingFiles();
makeRoomOnPhones();
// Storage may be forbidden, which should not keep the application from starting.
await followOldAddress().catch(console.warn);
