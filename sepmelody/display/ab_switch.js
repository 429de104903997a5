// The A/B players of a report: each loops an excerpt and plays the selected version.

import { Player } from "./player.js";

for (const form of document.querySelectorAll(".player")) {
  const player = new Player(form);
  const radios = [...form.querySelectorAll("input[type=radio]")];
  const updateGains = () => {
    player.gains = radios.map((radio) => Number(radio.checked));
  };
  player.loop = { start: 0, end: player.duration };
  form.addEventListener("change", updateGains);
  updateGains();
}
