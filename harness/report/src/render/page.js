"use strict";
// Draws the grids of heat_map.rs. Colours go from light to dark, so that they need no sense of hue.
const RAMP = [[255, 252, 224], [186, 226, 184], [78, 178, 196], [36, 96, 168], [14, 24, 74]];
const UNKNOWN = -2, EXACT = -1, NOT_FINITE = 64;
const SPECIAL = { "-": UNKNOWN, "0": EXACT, "!": NOT_FINITE };
const SPECIAL_LOOKS = {
  [UNKNOWN]: ["#b9bcc4", "not known"], [EXACT]: ["#fff", "exact"], [NOT_FINITE]: ["#f07800", "NaN or Inf"],
};
const AXIS_HEIGHT = 20;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

class HeatMap {
  constructor(figure) {
    const data = figure.dataset;
    this.data = data;
    this.rows = [...figure.querySelectorAll("li")];
    this.columns = data.columns.split(";");
    this.ticks = data.ticks.split(";");
    const levels = (row) => this.columns.map((_, at) => SPECIAL[row[at] ?? "-"] ?? row.charCodeAt(at) - 63);
    this.grids = [...figure.querySelectorAll("canvas")].map((canvas) => (
      { canvas, title: canvas.previousSibling.textContent, cells: canvas.dataset.cells.split(" ").map(levels) }
    ));
    this.used = new Set(this.grids.flatMap((grid) => grid.cells.flat()));
    const powers = [...this.used].filter((level) => !SPECIAL_LOOKS[level]).map((level) => this.power(level));
    // The scale always runs from rounding to an error as large as the values, so that neither looks like the other.
    this.low = data.floor ? +data.floor : Math.floor(Math.min(-4, ...powers));
    this.high = Math.max(this.low + 3, Math.ceil(Math.max(0, ...powers)));

    const caption = add(figure, "figcaption");
    this.addLegend(add(caption, "div"));
    this.output = add(caption, "output", "Point at a cell, or use Tab and the arrow keys.");
    for (const grid of this.grids) {
      new ResizeObserver(() => this.draw(grid)).observe(grid.canvas.parentNode);
      grid.canvas.onfocus = () => this.select(...(this.cursor ?? this.worst(grid)));
      grid.canvas.onkeydown = (event) => this.press(event);
      grid.canvas.onpointermove = ({ offsetX, offsetY }) => this.select(
        Math.floor(offsetY / this.rowHeight), Math.floor(offsetX / grid.canvas.clientWidth * this.columns.length),
      );
    }
  }

  get rowHeight() { return parseFloat(getComputedStyle(this.rows[0]).lineHeight); }

  power(level) { return +this.data.least + level / this.data.steps; }

  shade(power) {
    const at = clamp((power - this.low) / (this.high - this.low), 0, 1) * (RAMP.length - 1);
    const [from, to] = [RAMP[Math.floor(at)], RAMP[Math.ceil(at)]];
    return `rgb(${from.map((part, index) => Math.round(part + (to[index] - part) * (at % 1)))})`;
  }

  addLegend(legend) {
    legend.className = "legend";
    add(legend, "span", `${this.data.unit}:`);
    const swatch = (colour, text) => {
      const entry = add(legend, "span");
      add(entry, "i").style.background = colour;
      entry.append(text);
    };
    for (let power = this.low; power <= this.high; power++) swatch(this.shade(power), `1e${power}`);
    for (const level of this.used) if (SPECIAL_LOOKS[level]) swatch(...SPECIAL_LOOKS[level]);
  }

  worst({ cells }) {
    const tops = cells.map((row) => Math.max(...row));
    const row = tops.indexOf(Math.max(...tops));
    return [row, cells[row].indexOf(tops[row])];
  }

  press(event) {
    const far = this.columns.length, page = Math.ceil(far / 16);
    const move = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [0, -page], PageDown: [0, page], Home: [0, -far], End: [0, far],
    }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.select(this.cursor[0] + move[0], this.cursor[1] + move[1]);
  }

  select(row, column) {
    [row, column] = this.cursor = [clamp(row, 0, this.rows.length - 1), clamp(column, 0, this.columns.length - 1)];
    const reading = ({ title, cells }) => {
      const level = cells[row][column];
      const bound = { 0: "at most", 63: "at least" }[level] ?? "about";
      const value = SPECIAL_LOOKS[level]?.[1] ?? `${bound} ${(10 ** this.power(level)).toExponential(0)}`;
      return this.grids.length > 1 ? `${title.toLowerCase()} ${value}` : value;
    };
    this.output.value = `${this.rows[row].textContent}, ${this.columns[column]}: ${this.grids.map(reading).join(", ")}`;
    this.grids.forEach((grid) => this.draw(grid));
  }

  draw({ canvas, cells }) {
    const width = canvas.parentNode.clientWidth, step = this.rowHeight, height = cells.length * step;
    const count = this.columns.length, pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [width, height + AXIS_HEIGHT].map((length) => length * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = "#e4e8ed";
    pen.fillRect(0, 0, width, height);
    // Columns that share two pixels show their worst, so that one wrong token among thousands can be seen.
    const run = Math.ceil(2 * count / Math.max(width, 2)), x = (column) => Math.round(column / count * width);
    cells.forEach((levels, row) => {
      for (let column = 0; column < count; column += run) {
        const level = Math.max(...levels.slice(column, column + run)), span = x(column + run) - x(column);
        pen.fillStyle = SPECIAL_LOOKS[level]?.[0] ?? this.shade(this.power(level));
        pen.fillRect(x(column), row * step, span, step - 1);
        pen.fillStyle = "#000";
        if (level === NOT_FINITE) pen.fillRect(x(column), row * step + step / 2 - 2, span, 3);
      }
    });
    this.drawAxis(pen, width, height);
    if (!this.cursor) return;
    const [row, column] = this.cursor, box = [x(column) - 4, row * step - 2, x(column + 1) - x(column) + 8, step + 3];
    for (const [strokeStyle, lineWidth] of [["#fff", 4], ["#000", 2]]) {
      Object.assign(pen, { strokeStyle, lineWidth }).strokeRect(...box);
    }
  }

  drawAxis(pen, width, height) {
    Object.assign(pen, { fillStyle: "#566070", font: "11px sans-serif" });
    const count = this.columns.length, every = 2 ** Math.ceil(Math.log2(Math.max(1, count * 70 / width)));
    for (let column = 0; column < count; column += every) {
      const left = Math.round(column / count * width);
      pen.fillRect(left, height, 1, 5);
      const label = column ? this.ticks[column] : `${this.data.axis} ${this.ticks[0]}`;
      if (left + pen.measureText(label).width < width) pen.fillText(label, left + 2, height + 15);
    }
  }
}

document.querySelectorAll(".heat").forEach((figure) => new HeatMap(figure));
