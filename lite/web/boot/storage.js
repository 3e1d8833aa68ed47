// The visitor's files, which live in the browser's storage.

const TOLD = `linmat told about storage: ${root.pathname}`;
const FRAGILE = "Your changes are saved only in this browser, which may delete them. Download a notebook to keep it.";

// An upload comes in chunks of 1 MiB, and for each JupyterLite would read and write all that came before it.
function saveUploadsOnce(contents) {
  const uploads = new Map();
  wrap(contents, "save", async (save, path, options = {}) => {
    const { chunk, ...whole } = options;
    if (!chunk || whole.format !== "base64") return save(path, options);
    const pieces = (chunk !== 1 && uploads.get(path)) || [];
    pieces.push(atob(whole.content));
    uploads.set(path, pieces);
    if (chunk !== -1) return { ...whole, path, content: null };
    uploads.delete(path);
    return save(path, { ...whole, content: btoa(pieces.join("")) });
  });
}

// Python asks for the top folder's date at every import. JupyterLite would read all the files to answer, which takes a
// second once a model is among them, and its answer never changes.
function describeTopFolderOnce(contents) {
  let folder;
  wrap(contents, "get", async (get, path, options) => {
    if (options || !["", "/"].includes(path)) return get(path, options);
    folder ??= { ...(await get(path)), content: null };
    return folder;
  });
}

// Firefox puts this question to the visitor, so it waits until they have done something that is worth keeping.
function askToPersist(contents) {
  contents.fileChanged.connect(function ask() {
    if (navigator.userActivation?.hasBeenActive === false) return;
    contents.fileChanged.disconnect(ask);
    navigator.storage?.persist();
  });
}

// Once, when they first type. Safari deletes a site's storage after seven days without a visit.
async function tellHowToKeepWork({ target }) {
  if (!target.closest(".jp-Notebook .cm-content")) return;
  removeEventListener("beforeinput", tellHowToKeepWork, true);
  if (localStorage.getItem(TOLD) || (await navigator.storage?.persisted())) return;
  localStorage.setItem(TOLD, "yes");
  const download = async () => {
    await jupyterapp.shell.currentWidget.context.save();
    await jupyterapp.commands.execute("docmanager:download");
  };
  offer(FRAGILE, "Download", download, 15000);
}

application.then(({ serviceManager: { contents } }) => {
  saveUploadsOnce(contents);
  describeTopFolderOnce(contents);
  askToPersist(contents);
});
addEventListener("beforeinput", tellHowToKeepWork, true);
