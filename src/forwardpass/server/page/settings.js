// The settings panel. Only what the user has changed is stored and sent; the rest is the model's.

import { el } from "./dom.js";
import { STAGES } from "./funnel.js";

const SLIDERS = [
  ...STAGES,
  { name: "repetition_penalty", label: "Repetition penalty", min: 1, max: 2, step: 0.01, title: "Above 1, tokens that came before are less likely." },
];

/** Fills in the panel. Returns a function that gives `{system, ...request fields}`. */
export function setUpSettings(defaults) {
  const form = document.querySelector("#settings form");
  let chosen = JSON.parse(localStorage.getItem("settings")) ?? {};

  for (const { label, title, ...range } of SLIDERS) {
    const input = el("input", { type: "range", ariaLabel: label, ...range });
    form.querySelector("#sliders").append(el("label", { title }, label, el("output"), input));
  }

  function show() {
    for (const field of form.querySelectorAll("[name]")) {
      const value = chosen[field.name] ?? defaults[field.name] ?? "";
      if (field !== document.activeElement) field.value = value;
      if (field.type === "range") field.previousSibling.value = value;
    }
    localStorage.setItem("settings", JSON.stringify(chosen));
  }

  form.oninput = ({ target: { name, type, value } }) => {
    if (value === "") delete chosen[name];
    else chosen[name] = type === "range" || type === "number" ? Number(value) : value;
    show();
  };
  form.querySelector("#reset-settings").onclick = () => {
    chosen = {};
    show();
  };
  show();
  return () => ({ ...chosen });
}

export function setUpHeader() {
  const panel = document.querySelector("#settings");
  document.querySelector("#show-settings").onclick = ({ target }) => {
    panel.hidden = !panel.hidden;
    target.ariaExpanded = String(!panel.hidden);
  };

  const root = document.documentElement.dataset;
  root.theme = localStorage.getItem("theme") ?? "";
  document.querySelector("#theme").onclick = () => {
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = dark ? "light" : "dark";
    localStorage.setItem("theme", root.theme);
  };
}
