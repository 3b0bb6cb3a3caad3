// Picking a row marks all that belong to its source line, and scrolls the other panes to them.
const share = (row) => Number(row.dataset.share ?? 0);
const heaviest = (rows) => [...rows].reduce((a, b) => (share(b) > share(a) ? b : a), rows[0]);

function pick(row) {
  if (!row) return;
  const same = `[data-line="${row.dataset.line}"]`;
  for (const each of document.querySelectorAll(".picked")) each.classList.remove("picked");
  for (const each of document.querySelectorAll(same)) each.classList.add("picked");
  for (const pane of document.querySelectorAll(".pane")) {
    const shown = pane.contains(row) ? null : heaviest(pane.querySelectorAll(same));
    if (shown) pane.scrollTop = shown.offsetTop - pane.clientHeight / 3;
  }
}

addEventListener("click", (event) => pick(event.target.closest("[data-line]")));
addEventListener("focusin", (event) => pick(event.target.closest("[data-line]")));
pick(heaviest(document.querySelector(".pane").querySelectorAll("[data-line]")));
