"use strict";
// Draws the grids of heat_map.rs and value_map.rs. Colours go from light to dark, so that they need no sense of hue.
const RAMP = [[255, 252, 224], [186, 226, 184], [78, 178, 196], [36, 96, 168], [14, 24, 74]];
const RAMP_BELOW = [[255, 252, 224], [250, 196, 120], [214, 110, 30], [130, 50, 8]];
const UNKNOWN = -2, EXACT = -1, NOT_FINITE = 4096;
const SPECIAL = { "--": UNKNOWN, "00": EXACT, "!!": NOT_FINITE };
const SPECIAL_LOOKS = {
  [UNKNOWN]: ["#b9bcc4", "not known"], [EXACT]: ["#fff", "exact"], [NOT_FINITE]: ["#f07800", "NaN or Inf"],
};
const ROW = 15, PRINTED_WIDTH = 640;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function shade(ramp, share) {
  const at = clamp(share, 0, 1) * (ramp.length - 1), [from, to] = [ramp[Math.floor(at)], ramp[Math.ceil(at)]];
  return `rgb(${from.map((part, index) => Math.round(part + (to[index] - part) * (at % 1)))})`;
}

// Errors on a logarithmic scale. A cell is a level, and a higher one is worse.
class ErrorScale {
  constructor(data) {
    this.data = data;
    [this.columns, this.ticks] = [data.columns.split(";"), data.ticks.split(";")];
  }

  parse(row) {
    const digit = (at) => row.charCodeAt(at) - 63;
    return this.columns.map((_, at) => SPECIAL[row.slice(2 * at, 2 * at + 2) || "--"] ?? 64 * digit(2 * at) + digit(2 * at + 1));
  }

  fit(cells) {
    this.used = new Set(cells);
    const powers = [...this.used].filter((level) => !SPECIAL_LOOKS[level]).map((level) => this.power(level));
    // The scale always runs from rounding to an error as large as the values, so that neither looks like the other.
    this.low = this.data.floor ? +this.data.floor : Math.max(-9, Math.floor(Math.min(-4, ...powers)));
    this.high = Math.max(this.low + 3, Math.ceil(Math.min(7, Math.max(0, ...powers))));
  }

  value(level) { return (1 + level % 90 / 10) * 10 ** (+this.data.least + Math.floor(level / 90)); }

  power(level) { return Math.log10(this.value(level)); }

  shade(power) { return shade(RAMP, (power - this.low) / (this.high - this.low)); }

  rank(level) { return level; }

  colour(level) { return SPECIAL_LOOKS[level]?.[0] ?? this.shade(this.power(level)); }

  isMarked(level) { return level === NOT_FINITE; }

  text(level) {
    const bound = { 0: "at most ", [NOT_FINITE - 1]: "at least " }[level] ?? "";
    return SPECIAL_LOOKS[level]?.[1] ?? bound + this.value(level).toExponential(1).replace("+", "");
  }

  legend() {
    const powers = Array.from({ length: this.high - this.low + 1 }, (_, index) => this.low + index);
    const special = [...this.used].map((level) => SPECIAL_LOOKS[level]).filter(Boolean);
    return [...powers.map((power) => [this.shade(power), `1e${power}`]), ...special];
  }
}

// Measured values, which darken with their distance from the right one. Those far below it also get a dash.
class ValueScale {
  constructor(data) {
    this.right = +data.right;
    this.ticks = data.ticks.split("\t");
    this.columns = this.ticks.map((tick) => `${data.axis} ${tick}`);
  }

  parse(row) {
    const values = row.split(",");
    return this.columns.map((_, at) => parseFloat(values[at]));
  }

  fit(cells) {
    // A few far values would leave all others pale, so each side of the scale ends where nine tenths of them do.
    const reach = (sign) => {
      const all = cells.map((value) => sign * (value - this.right)).filter((by) => by > 0 && by < Infinity);
      return all.sort((a, b) => a - b)[Math.floor(0.9 * all.length)] ?? 0;
    };
    const [below, above] = [reach(-1), reach(1)];
    // Where one side holds only noise, it stays pale.
    [this.below, this.above] = [Math.max(below, Math.min(above, 1) / 2), Math.max(above, below / 2)];
    this.ends = [[below, this.right - this.below], [1, this.right], [above, this.right + this.above]]
      .filter(([isUsed]) => isUsed).map(([, value]) => value)
      .concat([Infinity, -Infinity, NaN].filter((value) => cells.includes(value)));
  }

  rank(value) { return Number.isNaN(value) ? -1 : Math.abs(value - this.right); }

  colour(value) {
    if (Number.isNaN(value)) return "#e4e8ed";
    const by = value - this.right;
    return by < 0 ? shade(RAMP_BELOW, -by / this.below) : shade(RAMP, by && by / this.above);
  }

  isMarked(value) { return value < this.right - this.below / 2; }

  text(value) {
    if (Number.isNaN(value)) return "none, or not known";
    const shown = `${+value.toPrecision(3)}`.replace("Infinity", "∞");
    return value === this.right ? `${shown} (right)` : shown;
  }

  legend() { return this.ends.map((value) => [this.colour(value), this.text(value)]); }
}

class HeatMap {
  constructor(figure, Scale) {
    [this.figure, this.data] = [figure, figure.dataset];
    this.scale = new Scale(this.data);
    this.rows = [...figure.querySelectorAll("li")];
    this.columns = this.scale.columns;
    this.grids = [...figure.querySelectorAll("canvas")].map((canvas) => {
      const cells = canvas.dataset.cells.split(" ").map((row) => this.scale.parse(row));
      const ticks = Object.assign(add(canvas.parentNode, "div"), { className: "ticks" });
      return { canvas, ticks, title: canvas.previousSibling.textContent, cells };
    });
    figure.style.setProperty("--rows", this.rows.length);
  }

  // Draws the map on a scale that fits `cells`.
  show(cells) {
    this.scale.fit(cells);
    this.output = add(this.figure, "output", "Point at a cell for its value, or use Tab and the arrow keys.");
    this.addLegend(add(this.figure, "figcaption"));
    for (const grid of this.grids) {
      const redraw = (room) => { this.draw(grid); this.drawTicks(grid, room); };
      new ResizeObserver(() => redraw(Infinity)).observe(grid.canvas);
      addEventListener("beforeprint", () => {
        this.figure.closest("details")?.setAttribute("open", "");
        redraw(PRINTED_WIDTH);
      });
      grid.canvas.onfocus = () => this.select(...(this.cursor ?? this.worst(grid)));
      grid.canvas.onkeydown = (event) => this.press(event);
      grid.canvas.onpointerdown = grid.canvas.onpointermove = ({ offsetX, offsetY }) => this.select(
        Math.floor(offsetY / ROW), Math.floor(offsetX / grid.canvas.clientWidth * this.columns.length),
      );
    }
  }

  addLegend(legend) {
    legend.className = "legend";
    add(legend, "span", `${this.data.unit}:`);
    for (const [colour, text] of this.scale.legend()) {
      const entry = add(legend, "span");
      add(entry, "i").style.background = colour;
      entry.append(text);
    }
  }

  // The index of the first of the worst cells.
  worstOf(cells) {
    const ranks = cells.map((cell) => this.scale.rank(cell));
    return ranks.indexOf(Math.max(...ranks));
  }

  worst({ cells }) {
    const row = this.worstOf(cells.map((row) => row[this.worstOf(row)]));
    return [row, this.worstOf(cells[row])];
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
    this.rows[this.cursor[0]].scrollIntoView({ block: "nearest" });
  }

  select(row, column) {
    [row, column] = this.cursor = [clamp(row, 0, this.rows.length - 1), clamp(column, 0, this.columns.length - 1)];
    const reading = ({ title, cells }) => {
      const value = this.scale.text(cells[row][column]);
      return this.grids.length > 1 ? `${title.toLowerCase()} ${value}` : value;
    };
    this.output.className = "reading";
    this.output.value = `${this.rows[row].textContent}, ${this.columns[column]}: ${this.grids.map(reading).join(", ")}`;
    this.grids.forEach((grid) => this.draw(grid));
  }

  // The style sheet gives the canvas its size, and stretches it if the page is printed.
  draw({ canvas, cells }) {
    const width = canvas.clientWidth, height = cells.length * ROW;
    const count = this.columns.length, pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [width, height].map((length) => length * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.fillStyle = "#e4e8ed";
    pen.fillRect(0, 0, width, height);
    // Columns that share two pixels show their worst, so that one wrong token among thousands can be seen.
    const run = Math.ceil(2 * count / Math.max(width, 2)), x = (column) => Math.round(column / count * width);
    cells.forEach((levels, row) => {
      for (let column = 0; column < count; column += run) {
        const shared = levels.slice(column, column + run), span = x(column + run) - x(column);
        const cell = shared[this.worstOf(shared)];
        pen.fillStyle = this.scale.colour(cell);
        pen.fillRect(x(column), row * ROW, span, ROW - 1);
        pen.fillStyle = "#000";
        if (this.scale.isMarked(cell)) pen.fillRect(x(column), row * ROW + ROW / 2 - 2, span, 3);
      }
    });
    if (!this.cursor) return;
    const [row, column] = this.cursor, box = [x(column) - 4, row * ROW - 2, x(column + 1) - x(column) + 8, ROW + 3];
    for (const [strokeStyle, lineWidth] of [["#fff", 4], ["#000", 2]]) {
      Object.assign(pen, { strokeStyle, lineWidth }).strokeRect(...box);
    }
  }

  // The ticks are spaced for a page that is at most `room` wide.
  drawTicks({ canvas, ticks }, room) {
    const count = this.columns.length, width = canvas.clientWidth * Math.min(1, room / document.body.clientWidth);
    const every = 2 ** Math.ceil(Math.log2(Math.max(1, count * 60 / width)));
    ticks.replaceChildren();
    for (let column = 0; column < count && (!column || (1 - column / count) * width > 24); column += every) {
      const label = column ? this.scale.ticks[column] : `${this.data.axis} ${this.scale.ticks[0]}`;
      add(ticks, "span", label).style.left = `${100 * column / count}%`;
    }
  }
}

// The maps get their colours together. Those of layers share one scale, so that runs can be compared by eye.
function show(maps) {
  const cells = maps.flatMap((map) => map.grids.flatMap((grid) => grid.cells.flat()));
  maps.forEach((map) => map.show(cells));
}
const mapsOf = (selector, Scale) => [...document.querySelectorAll(selector)].map((figure) => new HeatMap(figure, Scale));
show(mapsOf('.heat[data-floor=""]', ErrorScale));
[...mapsOf('.heat:not([data-floor=""])', ErrorScale), ...mapsOf(".measured", ValueScale)].forEach((map) => show([map]));
