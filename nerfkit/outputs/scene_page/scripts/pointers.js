// The mouse and fingers. Where there is a page to scroll, the wheel and vertical swipes are left to it.

const TAP_SLOP = 6; // CSS pixels
const WHEEL_PIXELS = [1, 33, 400]; // in a unit of each `deltaMode`

// `player` has move(action, ...amounts), focal() in CSS pixels, sharesScrolling() and hint(name).
function listenToPointers(canvas, player) {
  const pointers = new Map();
  let travel = 0; // of this gesture

  // Returns the middle of the pointers, and the distance between the first two.
  function grip() {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: Math.hypot(a.x - b.x, a.y - b.y) };
  }

  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    travel = pointers.size || event.button ? Infinity : 0;
    pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
  });

  canvas.addEventListener("pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = grip();
    pointers.set(event.pointerId, { x: event.clientX, y: event.clientY });
    const after = grip();
    const [right, down] = [after.x - before.x, after.y - before.y];
    travel += Math.hypot(right, down);
    const focal = player.focal();
    if (before.spread && after.spread) player.move("advance", Math.log(after.spread / before.spread));
    if (pointers.size > 1 || event.buttons > 1 || event.shiftKey) {
      player.move("pan", right / focal, down / focal);
    } else if (travel > TAP_SLOP) {
      player.move("drag", right / focal, down / focal, Math.sqrt(canvas.clientWidth * canvas.clientHeight) / focal);
    }
  });

  canvas.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && travel <= TAP_SLOP) {
      player.move("tap", (event.offsetX - canvas.clientWidth / 2) / player.focal());
    }
  });
  canvas.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());

  // `touch-action: pan-y` would let two fingers scroll the page too.
  canvas.addEventListener("touchmove", (event) => {
    if (event.touches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });

  canvas.addEventListener("wheel", (event) => {
    if (player.sharesScrolling() && !event.ctrlKey && !event.metaKey) {
      player.hint("wheel");
      return;
    }
    event.preventDefault();
    // A pinch on a trackpad comes as a wheel with Ctrl, in much smaller steps.
    const pixels = event.deltaY * WHEEL_PIXELS[event.deltaMode] * (event.ctrlKey ? 5 : 1);
    player.move("advance", -clamp(pixels / 700, -0.2, 0.2));
  }, { passive: false });
}
