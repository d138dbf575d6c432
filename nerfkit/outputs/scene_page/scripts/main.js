// Starts the player, and ties it to the buttons, the address and the rest of the page.

// Returns the embedded file as a Blob, and takes its text out of the page to free the memory.
function takeSpz() {
  const element = document.getElementById("scene-spz");
  const text = element.textContent;
  element.remove();
  const parts = [];
  const length = 1 << 20;
  for (let start = 0; start < text.length; start += length) {
    const characters = atob(text.slice(start, start + length));
    const bytes = new Uint8Array(characters.length);
    for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
    parts.push(bytes);
  }
  return new Blob(parts, { type: "application/octet-stream" });
}

function connectButtons(stage, player) {
  const onClick = (selector, action) => stage.querySelector(selector).addEventListener("click", action);
  onClick(".tour", () => player.toggleTour());
  onClick(".reset", () => player.reset());
  onClick(".help", () => player.hint(stage.dataset.hint === "controls" ? "" : "controls"));
  onClick(".fullscreen", () => (document.fullscreenElement ? document.exitFullscreen() : stage.requestFullscreen()));
  stage.querySelector(".fullscreen").hidden = !document.fullscreenEnabled;
}

// The address follows the view, so that it can be passed on. A framed page's address is its host's business.
function connectAddress(stage, player, isFramed) {
  function follow() {
    const view = linkedView(location.hash);
    if (view) player.jumpTo(view);
  }

  follow();
  addEventListener("hashchange", follow);
  stage.addEventListener("rest", () => {
    const { view, opening } = player.navigation;
    stage.dataset.view = fragmentOf(view);
    if (isFramed || (view === opening && !linkedView(location.hash))) return;
    history.replaceState(null, "", location.href.split("#")[0] + (view === opening ? "" : fragmentOf(view)));
  });
}

function main() {
  const stage = document.getElementById("scene");
  const spz = takeSpz();
  const player = new Player(stage, JSON.parse(document.getElementById("scene-data").textContent), spz);
  const isFramed = window.self !== window.top;
  if (isFramed) stage.classList.add("shares-scrolling");
  connectButtons(stage, player);
  connectAddress(stage, player, isFramed);
  // What is below the scene has not been parsed yet.
  addEventListener("DOMContentLoaded", () => {
    for (const link of document.querySelectorAll("a[data-scene-spz]")) link.href = URL.createObjectURL(spz);
  });
  player.start();
}

main();
