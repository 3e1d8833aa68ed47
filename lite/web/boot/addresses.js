// The address of a notebook that the site no longer has.

// Notebooks that the site used to have, and those that took their place.
const SUCCESSORS = new Map([
  ["01-first-steps.ipynb", "01-start-here.ipynb"],
  ["02-conformance.ipynb", "07-check-this-device.ipynb"],
]);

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

// Storage may be forbidden, which should not keep the application from starting.
await followOldAddress().catch(console.warn);
