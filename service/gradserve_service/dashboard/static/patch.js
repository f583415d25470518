// Changes only what differs between a page and its newer copy, so focus, selection and scroll stay put.

export function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else if (isBeingCopied(node)) node.parentElement.toggleAttribute("data-behind", true);
    else node.data = fresh.data;
    return;
  }
  if (node.matches("input, select, #notice") || node.isEqualNode(fresh)) return;
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  // Children are added and removed but never moved, which would take their focus away.
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !ids.has(child.id)) child.remove();
  let next = node.firstChild;
  for (const child of [...fresh.childNodes]) {
    let match = next;
    while (match && !isSame(match, child) && (child.id || !match.id)) match = match.nextSibling;
    if (match && isSame(match, child)) {
      removeBetween(next, match);
      patch(match, child);
      next = match.nextSibling;
    } else {
      node.insertBefore(child, next);
    }
  }
  removeBetween(next, null);
}

function removeBetween(node, end) {
  while (node !== end) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
}

const isSame = (node, other) => node.nodeName === other.nodeName && node.id === other.id;
// Only a log waits for its reader. A status or a count must be true even while it is selected.
const isBeingCopied = (node) =>
  node.parentElement.matches("pre") && !getSelection().isCollapsed && getSelection().containsNode(node, true);
