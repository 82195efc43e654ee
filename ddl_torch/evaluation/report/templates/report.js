for (const table of document.querySelectorAll(".sortable")) {
  const heads = [...table.tHead.rows[0].cells];
  heads.forEach((head, column) => head.addEventListener("click", () => {
    const isText = head.classList.contains("text");
    const rising = head.ariaSort ? head.ariaSort === "descending" : isText;
    for (const other of heads) other.removeAttribute("aria-sort");
    head.ariaSort = rising ? "ascending" : "descending";
    const rows = [...table.tBodies[0].rows];
    const value = row => row.cells[column].dataset.value;
    const order = (a, b) => isText ? value(a).localeCompare(value(b)) : value(a) - value(b);
    const filled = rows.filter(value).sort((a, b) => rising ? order(a, b) : order(b, a));
    table.tBodies[0].append(...filled, ...rows.filter(row => !value(row)));
  }));
}

for (const viewer of document.querySelectorAll(".viewer")) {
  const views = [...viewer.querySelectorAll(".view")];
  const controls = viewer.querySelector(".controls");
  const { slice, zoom, wipe, tile } = controls.elements;
  for (const view of views) {
    for (const frame of view.querySelectorAll(".result")) {
      const cover = frame.appendChild(document.createElement("div"));
      cover.className = "wipe";
      cover.append(view.querySelector("img").cloneNode());
    }
  }
  const update = () => {
    views.forEach((view, number) => { view.hidden = Boolean(slice) && number !== +slice.value; });
    viewer.style.setProperty("--zoom", zoom.value);
    viewer.style.setProperty("--wipe", wipe.value);
    viewer.style.setProperty("--tile", `${tile.value}px`);
    viewer.classList.toggle("zoomed", zoom.value > 1);
  };
  controls.addEventListener("input", update);
  viewer.addEventListener("click", event => {
    const box = event.target.closest(".frame")?.getBoundingClientRect();
    if (!box) return;
    const across = (event.clientX - box.left) / box.width, down = (event.clientY - box.top) / box.height;
    viewer.style.setProperty("--centre", `${100 * across}% ${100 * down}%`);
    if (zoom.value === "1") zoom.value = 3;
    update();
  });
  controls.hidden = false;
  update();
}
