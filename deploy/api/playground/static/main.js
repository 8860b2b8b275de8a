// Puts the page together.

import { getJson } from "./api.js";
import { Chart } from "./chart.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { Diagram } from "./diagram.js";
import { byId, setText } from "./dom.js";
import { explain } from "./explain.js";
import { findLearner, LearnerCard } from "./learner.js";
import { Monitor } from "./monitor.js";
import { Session } from "./session.js";
import { Settings } from "./settings.js";

const ERASE_WARNING = "Erase the chat, its images, the settings and the API key from this browser?";

const monitor = new Monitor();
const diagram = new Diagram(byId("replicas"));
const chart = new Chart();
const learnerCard = new LearnerCard();
const composer = new Composer();
const settings = new Settings();
const chat = new Chat(composer, settings);
// The draft is restored first, so that a question that got no answer is put back ahead of it.
const session = new Session({ draft: composer, chat, settings });

chat.addEventListener("send", () => monitor.wake());
byId("new-chat").addEventListener("click", () => chat.clear());
byId("undo").addEventListener("click", () => chat.undoClear());
byId("erase").addEventListener("click", () => confirm(ERASE_WARNING) && session.erase());
byId("show-cluster").addEventListener("click", ({ currentTarget: toggle }) => {
  toggle.ariaPressed = String(toggle.ariaPressed !== "true");
});

monitor.run({
  expectsWork: () => chat.isAnswering,
  async onReplicas(replicas) {
    const learner = findLearner(replicas);
    diagram.show(replicas);
    chart.show(replicas, learner?.promotions ?? []);
    learnerCard.show(replicas, learner);
    document.body.classList.toggle("no-drafts", replicas.every(({ speculation }) => !speculation));
    setText(byId("cluster-trouble"), "");
    if (!byId("model").textContent) setText(byId("model"), (await getJson("v1/models")).data[0].id);
  },
  onError(error) {
    setText(byId("cluster-trouble"), `Out of touch: ${explain(error)}.`);
    setText(byId("model"), ""); // it may come back with another
  },
});
