// Draws the report. It follows page.widgets.js in one script.

const report = JSON.parse(document.getElementById("data").textContent);
const PALETTE = ["#2f6fde", "#e8833a", "#2a9d78", "#b65fcf", "#d6b226", "#d9566b", "#48b2cf"];
const GREY = "#98a1b0";

// Figures

const time = (us) => (us >= 1000 ? `${number(us / 1000)} ms` : `${number(us)} µs`);
const percent = (us) => `${((100 * us) / report.time_us).toFixed(1)}%`;
const sum = (ops, field) => ops.reduce((total, op) => total + (op[field] ?? 0), 0);
const times = (actual, least) => (actual && least ? `${(actual / least).toFixed(2)} times` : "against");

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** Groups of ops with the same key, the costliest first. */
function groups(ops, key) {
  return [...Map.groupBy(ops, key)]
    .map(([name, members]) => ({ name, members, op: members[0], us: sum(members, "time_us") }))
    .sort((a, b) => b.us - a.us);
}

const lineOf = (op) => op.source.split(" (")[0];
const alike = (ops) =>
  groups(ops, (op) => [op.opfunc, op.sizes, op.fold, op.time_us, lineOf(op)].join());
const kinds = groups(report.ops, (op) => op.opfunc);
const colours = new Map(kinds.map((kind, n) => [kind.name, PALETTE[n] ?? GREY]));
const summary = (op) => `${op.opfunc} ${op.sizes.join("×")}\n${time(op.time_us)}\n${op.source}`;

const nameCell = (op) => [
  op.opfunc + (op.extrapolated ? " ~" : "") + (op.narrowed ? " *" : ""),
  quiet(op.sizes.join("×")),
];
const fileName = (op) => html("span", { title: lineOf(op) }, lineOf(op).split(/[/\\]/).pop());
const sourceCell = (op) => [
  fileName(op),
  quiet(op.module ?? op.source.match(/ \((.*)\)$/s)?.[1] ?? ""),
];

/** The 32 cores: hue follows the slowest digit of a core's number, and shade the faster ones. */
function splitCell(op) {
  const slices = op.fold.at(-1)?.[1] ?? 1;
  const within = op.cores / slices;
  const cores = Array.from({ length: 32 }, (_, core) => {
    let rest = core;
    const digits = op.fold.map(([loop, factor]) => {
      const digit = rest % factor;
      rest = Math.floor(rest / factor);
      return `${loop} slice ${digit + 1} of ${factor}`;
    });
    const hue = 215 + (300 * Math.floor(core / within)) / slices;
    const shade = 48 + (34 * (core % within)) / within;
    const busy = core < op.cores;
    const at = { x: (core % 8) * 8, y: Math.floor(core / 8) * 8, width: 7, height: 7, rx: 1 };
    return svg(
      "rect",
      { ...at, style: `fill:${busy ? `hsl(${hue} 62% ${shade}%)` : "var(--line)"}` },
      svg("title", {}, `core ${core}: ${busy ? digits.join(", ") || "everything" : "idle"}`),
    );
  });
  const factors = Object.entries(op.splits).filter(([, factor]) => factor > 1);
  const text = factors.map(([loop, factor]) => `${loop}=${factor}`).join(" ") || "one core";
  return html("div", { class: "split" }, svg("svg", { width: 63, height: 31 }, cores), text);
}

// Sections

function drawHeader() {
  document.title = report.title;
  show("title", report.title);
  show(
    "settings",
    `${report.cores} cores · ${report.planner} planner · ${report.numerics} numerics`,
  );
  show("left-out", [report.left_out, report.advice].filter(Boolean).join(" "));
  show("notes", report.notes.join(" "));
  const figure = (name, value, remark) =>
    html("section", {}, quiet(name), html("b", {}, value), quiet(remark));
  const { time_us, floor_us, ddr_bytes, min_ddr_bytes } = report;
  show("figures", [
    figure(
      "Modelled time",
      time(time_us),
      `${times(time_us, floor_us)} the floor; launch gaps add ${time(report.gap_us)}`,
    ),
    figure("LPDDR5 traffic", bytes(ddr_bytes), `${times(ddr_bytes, min_ddr_bytes)} the minimum`),
    figure(
      "Latency",
      time(report.latency_us),
      `copies: ${time(report.copy_us)} (assumed), ${bytes(report.copy_bytes)}`,
    ),
    figure("Throughput", `${number(report.calls_per_s ?? 0)} / s`, "calls, one behind another"),
    figure(
      "LPDDR5 used",
      bytes(report.memory_bytes),
      `weights: ${bytes(report.weight_bytes)}, state: ${bytes(report.state_bytes)}`,
    ),
    figure("LX peak per core", bytes(report.lx_peak_bytes), `of ${bytes(report.lx_bytes)}`),
    figure(
      "Device ops",
      `${report.ops.length}`,
      `launches: ${report.launches}, restickifies: ${report.restickifies}`,
    ),
    figure("Host ops", `${report.host_ops.length}`, `preparation ops: ${report.prep_ops.length}`),
  ]);
}

function drawTime() {
  const longest = Math.max(report.time_us, report.floor_us) || 1;
  const part = (name, us, colour) =>
    html("div", {
      title: `${name}: ${time(us)}`,
      style: `width:${(100 * us) / longest}%;background:${colour}`,
    });
  const plan = kinds.map(({ name, us }) => part(name, us, colours.get(name)));
  const named = kinds
    .slice(0, PALETTE.length)
    .map((k) => [`${k.name} ${percent(k.us)}`, colours.get(k.name)]);
  const rest = kinds.slice(PALETTE.length);
  show("time", [
    html(
      "div",
      { class: "bars" },
      [html("span", {}, `This plan, ${time(report.time_us)}`), html("div", { class: "bar" }, plan)],
      html("span", {}, `Floor, ${time(report.floor_us)}`),
      html("div", { class: "bar" }, part("floor", report.floor_us, "var(--ink)")),
    ),
    legend(rest.length ? [...named, [`others ${percent(sum(rest, "us"))}`, GREY]] : named),
  ]);
}

function drawRoofline() {
  const [peak, bandwidth] = [report.macs_per_us / 1000, report.bytes_per_us / 1000];
  const horizontal = logAxis("operations per byte of LPDDR5 traffic", -1, 4);
  const vertical = logAxis("operations per ns", 0, 5);
  const draw = (x, y) => {
    const corners = [
      [0.1, 0.1 * bandwidth],
      [peak / bandwidth, peak],
      [1e4, peak],
    ];
    const points = alike(report.ops).map(({ op, us }) => {
      const work = op.macs / op.speedup || op.sizes.reduce((a, b) => a * b, 1);
      const at = { cx: x(work / op.ddr_bytes), cy: y(work / op.time_us / 1000) };
      const r = 2.5 + 14 * Math.sqrt(us / report.time_us);
      const look = { r, fill: colours.get(op.opfunc), "fill-opacity": 0.7 };
      return svg("circle", { ...at, ...look }, svg("title", {}, summary(op)));
    });
    const roof = corners.map(([a, b]) => `${x(a)},${y(b)}`).join(" ");
    return [svg("polyline", { class: "limit", points: roof }), ...points];
  };
  show("roofline", [
    chart(horizontal, vertical, draw),
    quiet(
      "An operation is a multiply-add or a vector element. Ops wholly in LX are at the right edge.",
    ),
  ]);
}

function drawLx() {
  if (!report.lx.length) return show("lx", quiet("This plan keeps nothing in LX."));
  const starts = [0];
  for (const op of report.ops) starts.push(starts.at(-1) + op.time_us);
  const width = Math.min(report.ops.length, 150);
  const view = html("div");
  function drawFrom(begin) {
    const [from, to] = [starts[begin], starts[begin + width]];
    const visible = report.lx.filter(([, , first, last]) => last >= begin && first < begin + width);
    const draw = (x, y) =>
      visible.map(([address, size, first, last]) => {
        const [left, right] = [x(Math.max(starts[first], from)), x(Math.min(starts[last + 1], to))];
        const [top, bottom] = [y((address + size) / 1024), y(address / 1024)];
        const op = report.ops[first];
        const box = {
          x: left,
          y: top,
          width: Math.max(right - left, 1),
          height: Math.max(bottom - top, 1),
        };
        const title = svg("title", {}, `${bytes(size)} at ${address}, from ${summary(op)}`);
        return svg(
          "rect",
          { ...box, fill: colours.get(op.opfunc), "fill-opacity": 0.75, class: "buffer" },
          title,
        );
      });
    const addresses = linearAxis("address, KiB", 0, report.lx_peak_bytes / 1024);
    view.replaceChildren(chart(linearAxis("modelled time, µs", from, to), addresses, draw));
  }
  drawFrom(0);
  const slider = html("input", {
    type: "range",
    min: 0,
    max: report.ops.length - width,
    value: 0,
    "aria-label": "first op shown",
    style: "width:60%;margin:0 8px;padding:0;vertical-align:middle",
    input: (event) => drawFrom(Number(event.target.value)),
  });
  show("lx", view, width < report.ops.length ? [quiet(`${width} ops at a time`), slider] : []);
}

function drawTables() {
  show(
    "costliest",
    table(
      ["Op", ">Count", ">Time", ">Share", "Split over the cores", "Why", "Source"],
      alike(report.ops),
      ({ op, members, us }) => [
        nameCell(op),
        members.length,
        time(us),
        percent(us),
        splitCell(op),
        op.why,
        sourceCell(op),
      ],
    ),
  );
  show(
    "modules",
    table(
      ["Module", ">Ops", ">Time", ">Share", ">LPDDR5", "Its costliest op"],
      groups(report.ops, (op) => op.module.replace(/(?<=^|\.)\d+(?=\.|$)/g, "*") || "(top level)"),
      ({ name, members, us }) => {
        const { op } = alike(members)[0];
        const worst = [`${op.opfunc}: ${op.why}`, quiet(fileName(op))];
        return [
          name,
          members.length,
          time(us),
          percent(us),
          bytes(sum(members, "ddr_bytes")),
          worst,
        ];
      },
    ),
  );
  show(
    "restickifies",
    table(
      ["Cause", ">Count", ">Time", "Source"],
      groups(
        report.ops.filter((op) => op.cause),
        (op) => op.cause + lineOf(op),
      ),
      ({ op, members, us }) => [op.cause, members.length, time(us), sourceCell(op)],
    ),
  );
  const resting = report.unconfirmed.flatMap((label) =>
    alike(report.ops.filter((op) => op.unconfirmed.includes(label))).map((ops) => ({ label, ...ops })),
  );
  show(
    "unconfirmed",
    table(["Name", "Reading", "Op", ">Count", "Source"], resting, ({ label, op, members }) => [
      label,
      report.readings[label],
      nameCell(op),
      members.length,
      sourceCell(op),
    ]),
  );
  const when = { host: "breaks the graph", prep: "before each run", load: "once, on loading" };
  const order = (work) => Object.keys(when).indexOf(work.kind);
  show(
    "host",
    table(
      ["Ops", ">Count", "When", "Cause", "Source"],
      groups(report.host_work, (work) => work.kind + work.reason + lineOf(work)).sort(
        (a, b) => order(a.op) - order(b.op),
      ),
      ({ op, members }) => [
        [...new Set(members.map((work) => work.op))].join(", "),
        members.length,
        when[op.kind] ?? op.kind,
        op.reason,
        sourceCell(op),
      ],
    ),
  );
}

function drawOps() {
  const list = html("div");
  const numbered = report.ops.map((op, position) => ({ op, position }));
  const filter = (text) =>
    list.replaceChildren(
      table(
        [
          ">#",
          ">Kernel",
          "Op",
          "Split over the cores",
          "Operands → result",
          ">LPDDR5",
          ">Time",
          "Source",
        ],
        numbered.filter(({ op }) =>
          `${op.opfunc} ${op.source}`.toLowerCase().includes(text.toLowerCase()),
        ),
        ({ op, position }) => [
          position,
          op.kernel,
          nameCell(op),
          splitCell(op),
          `${op.memory.slice(0, -1).join(", ")} → ${op.memory.at(-1)}`,
          bytes(op.ddr_bytes),
          time(op.time_us),
          sourceCell(op),
        ],
        20,
      ),
    );
  filter("");
  const input = (event) => filter(event.target.value);
  show(
    "ops",
    html("input", { type: "search", placeholder: "Filter by op or source", input }),
    list,
  );
}

function drawStages() {
  const LINES = 1000;
  async function open(stage) {
    for (const button of buttons) button.setAttribute("aria-pressed", button.textContent === stage);
    const packed = Uint8Array.from(atob(report.ir[stage]), (character) => character.charCodeAt(0));
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
    const lines = (await new Response(stream).text()).split("\n");
    const text = html("pre");
    const more = html("button", { click: extend }, `Show the next ${LINES} lines`);
    function extend() {
      text.append(lines.splice(0, LINES).join("\n") + "\n");
      more.hidden = !lines.length;
    }
    extend();
    show("ir", text, more);
  }
  const stages = Object.keys(report.ir);
  const buttons = stages.map((stage) => html("button", { click: () => open(stage) }, stage));
  show("stages", buttons);
  if (stages.includes(location.hash.slice(1))) open(location.hash.slice(1));
}

for (const draw of [drawHeader, drawTime, drawRoofline, drawLx, drawTables, drawOps, drawStages])
  draw();
