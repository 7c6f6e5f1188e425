// Gives each loragraft node a read-only box for its report. Reports hold file names, so they are only ever text.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const KEY = "loragraft";
const SECTIONS = ["applied", "notes", "run"];
const [LEAST_WIDTH, LEAST_HEIGHT, MOST_HEIGHT, MARGINS] = [340, 72, 240, 24];
const boxes = new WeakMap();

function addBox(node) {
  const element = document.createElement("textarea");
  element.className = "comfy-multiline-input loragraft-report";
  element.readOnly = true;
  element.placeholder = "The report appears here after a run.";
  element.style.opacity = "0.85";
  const box = { node, element, height: LEAST_HEIGHT, sections: {}, output: null };
  const options = { serialize: false, getMinHeight: () => box.height };
  node.addDOMWidget("report", "loragraft-report", element, options).serialize = false;
  boxes.set(node, box);
  makeRoom(node, LEAST_WIDTH);
}

function makeRoom(node, width) {
  node.setSize([Math.max(node.size[0], width), Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

function show(box, sections) {
  box.sections = sections;
  box.element.value = SECTIONS.flatMap((name) => sections[name] ?? []).join("\n");
  // Warnings come last, and would be out of sight.
  if (box.element.scrollHeight > box.element.clientHeight) {
    box.height = Math.min(box.element.scrollHeight + MARGINS, MOST_HEIGHT);
    makeRoom(box.node, 0);
  }
}

// An id such as "12:3" is node 3 in the subgraph of node 12.
function findNode(id) {
  let node = { subgraph: app.rootGraph ?? app.graph };
  for (const part of String(id).split(":")) node = node?.subgraph?.getNodeById(part);
  return node;
}

app.registerExtension({
  name: KEY,
  nodeCreated(node) {
    if (node.comfyClass?.startsWith("Loragraft")) addBox(node);
  },
  setup() {
    api.addEventListener("executed", ({ detail }) => {
      const box = boxes.get(findNode(detail.node));
      const sections = detail.output?.[KEY]?.[0];
      // ComfyUI repeats a cached node's output, which must not wipe what sampling has added since.
      if (!box || !sections || box.output === JSON.stringify(sections)) return;
      box.output = JSON.stringify(sections);
      show(box, sections);
    });
    api.addEventListener("execution_error", ({ detail }) => {
      const box = boxes.get(findNode(detail.node_id));
      if (!box) return;
      box.output = null;
      show(box, { applied: [`Failed: ${detail.exception_message.trim()}`] });
    });
    api.addEventListener(KEY, ({ detail }) => {
      const box = boxes.get(findNode(detail.node));
      if (box) show(box, { ...box.sections, ...detail.sections });
    });
  },
});
