// A notebook links to the manual as it lies in the repository, and JupyterLab would look for that on the notebook drive.

const onDrive = new URL("files/docs/", root).href;
const onSite = new URL("docs/", root).href;

application.then(({ serviceManager: { contents } }) => {
  wrap(contents, "getDownloadUrl", async (addressOf, path) => {
    const address = await addressOf(path);
    return address.startsWith(onDrive) ? address.replace(onDrive, onSite).replace(/\.md$/, ".html") : address;
  });
});

function leaveToBrowser(event) {
  const link = event.target.closest(".jp-RenderedMarkdown a");
  if (!link?.href.startsWith(onSite)) return;
  link.target = "_blank";
  event.stopPropagation();
}

addEventListener("click", leaveToBrowser, true);
