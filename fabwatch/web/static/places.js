// Puts the scroll position and the keyboard back on Back and Forward, and shows what was chosen.

const main = document.getElementById("view");
const places = new Map(); // By entry of the browser's history.
let shown = null; // The entry whose view is on the page.

history.scrollRestoration = "manual"; // The browser would scroll before the view has been fetched.

const nameOf = (control) => control.dataset.id ?? control.getAttribute("href") ?? control.textContent;
const named = (name) => [...main.querySelectorAll("a, button")].filter((x) => nameOf(x) === name);

/** Call this when the address has changed, while the old view is still on the page. */
export function leave() {
  if (shown !== null) {
    const control = document.activeElement.closest("main a, main button");
    const name = control && nameOf(control);
    const unfolded = [...main.querySelectorAll("details")].map((each) => each.open);
    places.set(shown, { top: scrollY, name, index: named(name).indexOf(control), unfolded });
  }
  shown = null;
  if (history.state === null) history.replaceState(Math.random(), "");
}

/** Call this when a view has been drawn. It acts once for each change of address. */
export function arrive() {
  if (shown !== null) return;
  shown = history.state;
  const place = places.get(shown);
  if (!place) return reveal();
  main.querySelectorAll("details").forEach((each, index) => (each.open = place.unfolded[index]));
  scrollTo(0, place.top);
  named(place.name)[place.index]?.focus({ preventScroll: true });
}

/** Scrolls to what the view marks as chosen, or to the top of a list whose page was turned. */
function reveal() {
  // What was just clicked stays under the pointer, for a second click.
  const marked = [...main.querySelectorAll("[data-reveal]:not(:focus)")];
  for (const each of [marked.at(-1), marked[0]]) each?.scrollIntoView({ block: "nearest" });
  const list = document.activeElement.closest(".pager")?.parentElement;
  if (list?.getBoundingClientRect().top < 0) list.scrollIntoView();
}
