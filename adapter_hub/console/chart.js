const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [460, 210, 48, 18, 16, 38];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity));
  return element;
}

/** About four round numbers from at or below `low` to at or above `high`. */
function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low || 1) / 4, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step =
    power *
    [1, 2, 2.5, 5, 10].find(
      (factor) => factor * power >= rough && !(smallest && (factor * power) % smallest),
    );
  const first = Math.floor(low / step);
  return Array.from(
    { length: Math.max(2, Math.ceil(high / step) - first + 1) },
    (_, index) => +((first + index) * step).toPrecision(12),
  );
}

/** series: [{points: [{x, y, label}]}]. levels: [{y, label}], drawn as dashed lines. */
export function lineChart({
  title,
  series,
  levels = [],
  xLabel,
  xRange,
  top = 0,
  format = String,
  dots = true,
}) {
  const points = series.flatMap((one) => one.points);
  const xs = ticks(...(xRange ?? [0, Math.max(1, ...points.map((point) => point.x))]), 1);
  const heights = [0, top, ...[...points, ...levels].map((point) => point.y)];
  const ys = ticks(Math.min(...heights), Math.max(...heights));
  const x = (value) => LEFT + ((value - xs[0]) / (xs.at(-1) - xs[0])) * (WIDTH - LEFT - RIGHT);
  const y = (value) =>
    HEIGHT - BOTTOM - ((value - ys[0]) / (ys.at(-1) - ys[0])) * (HEIGHT - TOP - BOTTOM);
  const across = (value, kind) =>
    svg("line", { class: kind, x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) });
  const text = (left, down, anchor, words) =>
    svg("text", { x: left, y: down, "text-anchor": anchor }, String(words));
  const line = ({ points: own }, index) =>
    svg(
      "g",
      { class: `series-${index % 4}` },
      svg("polyline", { points: own.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
      (dots ? own : []).map((point) =>
        svg("circle", { cx: x(point.x), cy: y(point.y), r: 4 }, svg("title", {}, point.label)),
      ),
    );
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    ys.map((value) => [across(value, "grid"), text(LEFT - 8, y(value) + 4, "end", format(value))]),
    xs.map((value) => text(x(value), HEIGHT - BOTTOM + 17, "middle", value)),
    text((WIDTH + LEFT - RIGHT) / 2, HEIGHT - 3, "middle", xLabel),
    levels.map((level) => [
      across(level.y, "level"),
      text(WIDTH - RIGHT, y(level.y) - 5, "end", level.label),
    ]),
    series.map(line),
  );
}
