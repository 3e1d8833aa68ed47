// Small screens and fingers.

// The file browser would cover most of a phone's screen. JupyterLab opens it at several moments of its start, in no
// fixed order, so it is closed whenever it lies over a document and the visitor did not ask for it.
function makeRoom({ shell }) {
  let asked = false;
  function collapse() {
    if (!asked && shell.currentWidget?.context && !shell.leftCollapsed) shell.collapseLeft();
    if (shell.isSideTabBarVisible("right")) shell.toggleSideTabBarVisibility("right");
  }
  function noteInput({ target, type }) {
    if (type === "keydown" || !target.closest("#jp-main-dock-panel, #jupyterlite-loading-indicator")) asked = true;
  }
  for (const type of ["pointerdown", "keydown"]) addEventListener(type, noteInput, true);
  shell.layoutModified.connect(collapse);
  shell.currentChanged.connect((_, { newValue }) => {
    if (newValue?.context) asked = false;
    collapse();
  });
}

// A menu acts on the item that the pointer last moved over, and a finger can come down without moving.
function pointAtTappedItem({ target, pointerType, clientX, clientY }) {
  if (pointerType === "mouse") return;
  target.closest(".lm-Menu")?.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
}

// JupyterLab's margin would push the right edge of each output out of sight. A chart is drawn for the window's width,
// and is shrunk if it was drawn otherwise, or before the phone was turned.
const STYLE = `
  @media (width <= 760px) { body .jp-OutputArea-child .jp-OutputArea-output { margin-left: 0; } }
  .vega-embed { max-width: 100%; }
  .vega-embed .marks { max-width: 100%; height: auto !important; }
`;

if (innerWidth <= 760 && document.body.dataset.notebook === "lab") application.then(makeRoom);
addEventListener("pointerup", pointAtTappedItem, true);
document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
