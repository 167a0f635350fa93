// Building elements. Strings always become text nodes, so nothing from a model or a file name is read as markup.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
