// What a host's headers would otherwise break.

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

promiseEveryWait();
revalidateChangingFiles();
