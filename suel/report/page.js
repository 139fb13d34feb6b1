// Progressive enhancement for report.html. The page is complete without this script.

/** Create a `tag` element with the given DOM `properties`. */
function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/** Make each header of `table` a button that sorts the rows by its column. */
function addSorting(table) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  let nextColumnIndex = 0;
  for (const header of table.tHead.rows[0].cells) {
    const columnIndex = nextColumnIndex;
    nextColumnIndex += header.colSpan;
    const getText = row => row.cells[columnIndex].textContent.trim();
    const getNumber = row => header.classList.contains("name") ? NaN : parseFloat(getText(row).replaceAll(",", ""));
    // Cells that are not numbers, or are equal as numbers, are compared as text.
    const compareRows = (a, b) => getNumber(a) - getNumber(b) || getText(a).localeCompare(getText(b), "en", {numeric: true});
    const button = createElement("button", {textContent: header.textContent});
    header.replaceChildren(button);
    button.onclick = () => {
      const direction = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of header.parentNode.cells) other.ariaSort = null;
      header.ariaSort = direction > 0 ? "ascending" : "descending";
      rows.sort((a, b) => direction * compareRows(a, b));
      body.append(...rows);
    };
  }
}

/** Add a search box above `table` that hides the rows that do not contain its text. */
function addFilter(table) {
  const input = createElement("input", {type: "search", placeholder: "Filter", ariaLabel: "Filter the table", className: "screen"});
  table.parentNode.before(input);
  input.oninput = () => {
    const query = input.value.toLowerCase();
    for (const row of table.tBodies[0].rows) row.hidden = !row.textContent.toLowerCase().includes(query);
  };
}

/** Add to `container` a slider that selects and describes a row of the threshold table. */
function addThresholdSlider(container) {
  const rows = [...document.querySelectorAll("#thresholds tbody tr")];
  const slider = createElement("input", {type: "range", max: rows.length - 1, value: rows.length >> 1, ariaLabel: "Threshold"});
  const output = createElement("output", {});
  container.append(slider, output);
  const showThreshold = () => {
    const [score, flagged, sensitivity, , precision] = [...rows[slider.value].cells].map(cell => cell.textContent);
    output.value = `A score of ${score} or more flags ${flagged} of rows and finds ${sensitivity} of the positives. Of those flagged, ${precision} are positive.`;
    slider.ariaValueText = output.value;
    rows.forEach((row, index) => row.classList.toggle("chosen", index === slider.valueAsNumber));
  };
  slider.oninput = showThreshold;
  showThreshold();
}

/** Add to the caption of `figure` a link that downloads its plot as an SVG file. */
function addDownloadLink(figure) {
  const svg = figure.querySelector("svg");
  const file = new Blob([new XMLSerializer().serializeToString(svg)], {type: "image/svg+xml"});
  const download = `${svg.parentNode.ariaLabel}.svg`;
  const link = createElement("a", {textContent: "Save as SVG", download, href: URL.createObjectURL(file), className: "screen"});
  figure.querySelector("figcaption").append(" ", link);
}

/** Show the predictors and value of the `heatMap` cell that the pointer or the arrow keys select. */
function addCellReadout(heatMap) {
  const names = JSON.parse(heatMap.closest("[data-names]").dataset.names);
  // The lower triangle in row order: 127 represents data-limit, and -128 represents NaN.
  const cells = Int8Array.from(atob(heatMap.dataset.cells), character => character.charCodeAt(0));
  const output = createElement("output", {value: "Point at a cell, or use the arrow keys, to name it.", className: "screen"});
  heatMap.parentNode.append(output);
  const clampIndex = index => Math.max(0, Math.min(names.length - 1, Math.floor(index)));
  let rowIndex = 0;
  let columnIndex = 0;
  const selectCell = (row, column) => {
    rowIndex = clampIndex(row);
    columnIndex = clampIndex(column);
    const low = Math.min(rowIndex, columnIndex);
    const high = Math.max(rowIndex, columnIndex);
    const cell = cells[high * (high + 1) / 2 + low];
    const value = cell < -127 ? "not measured" : (cell / 127 * heatMap.dataset.limit).toFixed(2);
    output.value = `${names[rowIndex]} and ${names[columnIndex]}: ${value}`;
  };
  heatMap.tabIndex = 0;
  heatMap.onpointermove = heatMap.onpointerdown = event => {
    const bounds = heatMap.querySelector("image").getBoundingClientRect();
    selectCell((event.clientY - bounds.top) / bounds.height * names.length, (event.clientX - bounds.left) / bounds.width * names.length);
  };
  heatMap.onkeydown = event => {
    const step = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
    if (!step) return;
    event.preventDefault();
    selectCell(rowIndex + step[0], columnIndex + step[1]);
  };
}

for (const table of document.querySelectorAll("table.sortable")) {
  addSorting(table);
  if (table.tBodies[0].rows.length > 10) addFilter(table);
}
document.querySelectorAll("#threshold").forEach(addThresholdSlider);
document.querySelectorAll("figure:has(svg)").forEach(addDownloadLink);
document.querySelectorAll("[data-cells]").forEach(addCellReadout);
