// Describing elements, and bringing the document in line with a description.
//
// The page is drawn again every few seconds. Elements that are still wanted are changed in place, so that the focus,
// the selection and what is being typed survive. A string always becomes a text node: nothing from a user or a model
// is ever read as markup.

const SVG = "http://www.w3.org/2000/svg";
const LIVE_PROPERTIES = ["value", "checked"];
const descriptions = new WeakMap();

const flattened = (children) => [children].flat(Infinity).filter((child) => child);

// An element's description. Its `key` or `id` says which element it is when its siblings come, go or move.
export const el = (tag, { key, ...attributes } = {}, ...children) => ({ tag, key: key ?? attributes.id, attributes, children: flattened(children) });

export const svg = (...description) => ({ ...el(...description), namespace: SVG });

// Make `children` the content of `root`. If the focused element goes, its section's heading takes the focus.
export function drawInto(root, children) {
  const focused = root.contains(document.activeElement) ? document.activeElement : null;
  const section = focused?.closest("section");
  updateChildren(root, flattened(children));
  if (!focused || focused === document.activeElement) return;
  const candidates = [focused, section?.querySelector("h2"), root.querySelector("h1")];
  candidates.find((element) => element?.isConnected)?.focus({ preventScroll: true });
}

const identity = (child) => (typeof child === "string" ? "text" : `${child.tag} ${child.key ?? ""}`);

function updateChildren(parent, children) {
  const existing = Map.groupBy(parent.childNodes, (node) => identity(descriptions.get(node) ?? ""));
  const nodes = children.map((child) => existing.get(identity(child))?.shift() ?? create(child));
  for (const unwanted of [...existing.values()].flat()) unwanted.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, children[index]);
  });
}

function create(child) {
  if (typeof child === "string") return document.createTextNode(child);
  return child.namespace ? document.createElementNS(child.namespace, child.tag) : document.createElement(child.tag);
}

function update(node, child) {
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    return;
  }
  const before = descriptions.get(node)?.attributes ?? {};
  descriptions.set(node, child);
  updateChildren(node, child.children); // First, since a select's value needs its options.
  for (const name of Object.keys({ ...before, ...child.attributes })) {
    const value = child.attributes[name];
    if (name.startsWith("on")) node[name] = value;
    else if (LIVE_PROPERTIES.includes(name)) node[name] === value || (node[name] = value);
    else if (value === false || value == null) node.removeAttribute(name);
    else if (value !== before[name]) node.setAttribute(name, value === true ? "" : value);
  }
}
