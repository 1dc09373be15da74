// Not a module: it runs before the first paint, so that a dark page never flashes white.
{
  const KEY = "fabwatch-theme";
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (prefersDark.matches ? "dark" : "light");
  let chosen = null;
  try {
    chosen = localStorage.getItem(KEY);
  } catch {
    // Storage is blocked: a choice lasts until the page is loaded again.
  }

  const apply = () => {
    const theme = chosen ?? system();
    document.documentElement.dataset.theme = theme;
    const button = document.getElementById("theme");
    if (button) {
      button.title = `Switch to the ${theme === "dark" ? "light" : "dark"} theme`;
      button.setAttribute("aria-label", button.title);
    }
    dispatchEvent(new Event("themechange"));
  };

  const toggle = () => {
    const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    chosen = other === system() ? null : other; // Choosing the system's theme clears the choice.
    apply();
    try {
      if (chosen) localStorage.setItem(KEY, chosen);
      else localStorage.removeItem(KEY);
    } catch {
      // As above.
    }
  };

  apply();
  prefersDark.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").addEventListener("click", toggle);
    apply();
  });
}
