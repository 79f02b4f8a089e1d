// The page that `forwardpass trace --html` writes, with all its passes inside it.

import { el } from "./dom.js";
import { inspector } from "./inspector.js";

const stored = JSON.parse(document.querySelector("#trace").textContent);
const traced = stored.passes.map((pass) => pass.position);
const whole = inspector({ load: async () => stored, has: (position) => traced.includes(position) });

document.body.append(el("h1", {}, "A forward pass ", el("small", {}, stored.model)), whole.element);
whole.open(traced.at(-1));
