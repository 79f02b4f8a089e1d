// The experts that each layer's router chose.

import { el } from "./dom.js";
import { layerGrid, panel, percent, shade } from "./parts.js";

export function expertsPanel({ experts }, { layers }) {
  const routed = [...layers.keys()].filter((number) => layers[number].experts);
  if (!routed.length) return "";
  const grid = layerGrid(routed, experts, "expert", (number, expert) => {
    const weight = layers[number].expert_weights[layers[number].experts.indexOf(expert)];
    const title = `layer ${number}, expert ${expert}: ${weight === undefined ? "not run" : percent(weight)}`;
    return shade(el("span", { className: "cell", title }), weight === undefined ? 0 : 0.3 + (0.7 * weight) / layers[number].expert_weights[0]);
  });
  return panel("experts", "Experts", [
    `A layer has ${experts} feed-forward networks, and its router runs only ` +
    `${layers[routed[0]].experts.length} of them for this token. The stronger the colour, the more that one counts.`,
  ], grid);
}
