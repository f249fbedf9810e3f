// One chart, drawn by BokehJS. A trace has `x`, `y`, a `name`, a `colour` and a `dash`; it may have a
// band from `low` to `high`, or stand on a `floor`. A point is the mean of the steps `from` to `to`.

const LAYERS = {
  area: () => new Bokeh.VArea({ x: { field: "x" }, y1: { field: "low" }, y2: { field: "high" } }),
  edge: () => new Bokeh.Line({ x: { field: "x" }, y: { field: "y" }, line_alpha: 0.35, line_join: "round" }),
  line: () => new Bokeh.Line({ x: { field: "x" }, y: { field: "y" }, line_width: 1.8, line_join: "round" }),
  dots: () => new Bokeh.Scatter({ x: { field: "x" }, y: { field: "y" }, size: 6, line_color: null }),
};

/** [a layer's kind, its columns, its look], for each layer of a trace. */
function layersOf({ x, y, low, high, floor, colour, dash, dotted }) {
  const top = floor ? y.map((value, n) => value + floor[n]) : y;
  const area = floor ? { x, low: floor, high: top } : low && { x, low, high };
  // A spike's area is too thin to see, and so is a band of single steps.
  const edge = !floor && low && { x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()] };
  return [
    edge && ["edge", edge, { line_color: colour }],
    area && ["area", area, { fill_color: colour, fill_alpha: floor ? 0.8 : 0.18 }],
    !floor && ["line", { x, y }, { line_color: colour, line_dash: dash[1] ? dash : [] }],
    dotted && ["dots", { x, y: top }, { fill_color: colour }],
  ].filter(Boolean);
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });

class ShortNumbers extends Bokeh.TickFormatter {
  doFormat(ticks) {
    const size = Math.max(...ticks.map(Math.abs));
    const round = ticks.every((tick) => tick % 100 === 0);
    const text = (tick) => {
      if (tick && (size < 1e-3 || size >= 1e9)) return Number(tick.toPrecision(7)).toExponential().replace("+", "");
      return round ? compact.format(tick) : tick.toLocaleString("en", { maximumSignificantDigits: 7 });
    };
    return ticks.map((tick) => text(tick).replaceAll("-", "−"));
  }
}

/** A constant is level on an axis of its own size, whatever rounding its means have met. */
function valueRange(layers) {
  const values = layers.flatMap(([, { y = [], low = [], high = [] }]) => [...y, ...low, ...high]);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = most - least > 1e-5 * Math.abs(most) ? (most - least) / 20 : Math.abs(most) / 2 || 1;
  return { start: least - margin, end: most + margin };
}

/** What the tooltip says of a trace's nth point. */
function reading({ y, low, high, from, to }, n) {
  const steps = from[n] === to[n] ? `Step ${whole(from[n])}` : `Steps ${whole(from[n])} to ${whole(to[n])}`;
  const [value, least, most] = [y, low ?? y, high ?? y].map((values) => figures(values[n]));
  const raw = least === most ? `unsmoothed ${least}` : `${least} to ${most}`;
  return { steps, value: value === least && value === most ? value : `${value} (${raw})` };
}

/** From the origin to a line through some points. */
function distanceToLine(points) {
  return Math.min(...points.map(([x, y], n) => {
    const [dx, dy] = [(points[n + 1]?.[0] ?? x) - x, (points[n + 1]?.[1] ?? y) - y];
    const along = Math.max(0, Math.min(1, -(x * dx + y * dy) / (dx * dx + dy * dy) || 0));
    return Math.hypot(x + along * dx, y + along * dy);
  }));
}

class Chart {
  /** `onZoom` gets a range of steps, or null; `onChoose` gets the traces nearest a click, and its step. */
  constructor(node, onZoom, onChoose) {
    const axis = (ticker) => new Bokeh.LinearAxis({
      ticker: new Bokeh.BasicTicker({ num_minor_ticks: 0, ...ticker }), formatter: new ShortNumbers(),
      axis_line_color: null, major_tick_line_color: null, major_tick_out: 0, major_label_text_font_size: "11px",
      major_label_text_font: getComputedStyle(document.body).fontFamily,
      major_label_policy: new Bokeh.NoOverlap({ min_distance: 3 }),
    });
    const [steps, values] = [axis({ min_interval: 1, desired_num_ticks: 4 }), axis({ desired_num_ticks: 4 })];
    const grid = new Bokeh.Grid({ dimension: 1, ticker: values.ticker });
    const marker = new Bokeh.Span({ dimension: "height", line_dash: [3, 3] });
    const cursor = new Bokeh.Span({ dimension: "height", level: "overlay" });
    const drag = new Bokeh.BoxSelectTool({ dimensions: "width", renderers: [] });
    const active_drag = matchMedia("(pointer: coarse)").matches ? null : drag; // a finger scrolls
    const plot = new Bokeh.Plot({
      x_range: new Bokeh.Range1d(), y_range: new Bokeh.Range1d(),
      below: [steps], left: [values], center: [grid, marker, cursor],
      toolbar: new Bokeh.Toolbar({ tools: [drag], active_drag }), toolbar_location: null, context_menu: null,
      sizing_mode: "stretch_both", min_border: 6, min_border_left: 44, min_border_right: 12,
      outline_line_color: null, border_fill_color: null, background_fill_color: null,
    });
    Object.assign(this, { node, plot, steps, values, grid, marker, cursor, traces: [], layers: new Map() });
    plot.on_event("selectiongeometry", ({ geometry: { x0, x1 }, final }) => final && x1 - x0 >= 1 && onZoom([x0, x1]));
    let click; // waits, as it may be the first of two
    plot.on_event("tap", ({ x, sx, sy }) => {
      this.point(x); // a finger cannot hover
      const traces = this.under(sx, sy);
      clearTimeout(click);
      click = setTimeout(() => onChoose(traces, x), 300);
    });
    plot.on_event("doubletap", () => {
      clearTimeout(click);
      onZoom(null);
    });
    plot.on_event("mousemove", ({ x }) => this.point(x));
    node.onpointerleave = ({ pointerType }) => {
      if (pointerType === "touch") return;
      cursor.location = null;
      hideTip();
    };
    node.chart = this;
  }

  /** The first call's promise ends once the chart is on the screen. */
  draw(traces, [start, end]) {
    const [grid, faint, line] = ["--grid", "--faint", "--line"].map(cssValue);
    this.traces = traces;
    for (const axis of [this.steps, this.values]) axis.major_label_text_color = faint;
    this.steps.axis_line_color = line;
    this.grid.grid_line_color = grid;
    this.marker.line_color = this.cursor.line_color = faint;
    this.plot.x_range.setv({ start, end });
    const layers = traces.map(layersOf);
    this.plot.y_range.setv(valueRange(layers.flat()));
    const wanted = traces.flatMap((trace, n) => layers[n].map(([kind, data, look]) => {
      const layer = this.layer(trace.name, kind, data);
      layer.glyph.setv(look);
      return layer;
    }));
    for (const layer of this.layers.values()) layer.visible = wanted.includes(layer);
    this.plot.renderers = [...this.layers.values()];
    return (this.shown ??= Bokeh.Plotting.show(this.plot, this.node).then((view) => (this.view = view)));
  }

  /** Layers are reused, as Bokeh does not free all of a removed one, and a live page redraws for days. */
  layer(name, kind, data) {
    const key = `${kind} ${name}`;
    if (!this.layers.has(key)) {
      const data_source = new Bokeh.ColumnDataSource();
      this.layers.set(key, new Bokeh.GlyphRenderer({ name: key, glyph: LAYERS[kind](), data_source }));
    }
    this.layers.get(key).data_source.setv({ data }, { check_eq: false });
    return this.layers.get(key);
  }

  /** A dashed line at a step, or none for null. */
  mark(step) {
    this.marker.location = step;
  }

  /** The traces that pass nearest to a place on the screen: several, where they overlap. */
  under(sx, sy) {
    const { x_scale, y_scale } = this.view.frame;
    const distances = this.traces.map(({ x, y }) => {
      return distanceToLine(x.map((step, n) => [x_scale.compute(step) - sx, y_scale.compute(y[n]) - sy]));
    });
    return this.traces.filter((_, n) => distances[n] < Math.min(...distances) + 0.5);
  }

  nearest(step) {
    return this.traces.map((trace) => {
      const n = trace.x.indexOf(closest(trace.x, step));
      return { trace, step: trace.x[n], ...reading(trace, n) };
    }).sort((a, b) => Math.abs(a.step - step) - Math.abs(b.step - step));
  }

  point(step) {
    const points = this.nearest(step);
    const shown = points[0].steps;
    const row = ({ trace, steps, value }) => el("tr", {},
      el("th", {}, el("i.dot", { style: `background: ${trace.colour}` }), trace.name, steps !== shown && ` (${steps.toLowerCase()})`),
      el("td", {}, value),
    );
    this.cursor.location = points[0].step;
    const rows = this.traces.map((trace) => row(points.find((point) => point.trace === trace)));
    placeTip(this.node, el("b", {}, shown), el("table", {}, rows));
  }

  async close() {
    await this.shown;
    this.plot.document.clear();
  }
}
