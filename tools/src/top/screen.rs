//! Draws `accel top`.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Cell, Paragraph, Row, Sparkline, Table, Wrap};
use sockaccel_core::stats::ProcessCounter::{Sleeps, SpinHits};
use sockaccel_core::stats::SocketCounter::{
    KernelBytesReceived, KernelBytesSent, RingBytesReceived, RingBytesSent,
};

use super::model::{Flow, History, Model, TREND_READINGS};
use crate::page::{bytes, counted, share};
use crate::reading::snapshot::Process;
use crate::reading::words::{drops, flow, name_of, why};

const NO_FLOWS: &str = "No accelerated process has a socket. Start one with `accel run PROGRAM`.";
const RING: Color = Color::Green;
const KERNEL: Color = Color::Yellow;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The chosen flow's lines, and the rule above them.
const DETAIL_HEIGHT: u16 = 7;

/// A column of the table of flows.
struct Column {
    heading: &'static str,
    /// With none, it takes what is left.
    width: Option<u16>,
    /// It is left out on a narrower screen.
    least_screen: u16,
    is_number: bool,
    text: fn(&Process, &Flow) -> String,
}

#[rustfmt::skip]
const COLUMNS: &[Column] = &[
    Column { heading: "PID", width: Some(7), least_screen: 90, is_number: true, text: |process, _| process.pid.to_string() },
    Column { heading: "PROGRAM", width: Some(12), least_screen: 0, is_number: false, text: |process, _| process.command.escape_debug().to_string() },
    Column { heading: "FD", width: Some(5), least_screen: 0, is_number: true, text: |_, row| row.socket.fd.to_string() },
    Column { heading: "PATH", width: Some(6), least_screen: 0, is_number: false, text: |_, row| row.socket.path.into() },
    Column { heading: "SENT/s", width: Some(8), least_screen: 0, is_number: true, text: |_, row| bytes(row.socket.counters.sum([RingBytesSent, KernelBytesSent])) },
    Column { heading: "RECV/s", width: Some(8), least_screen: 0, is_number: true, text: |_, row| bytes(row.socket.counters.sum([RingBytesReceived, KernelBytesReceived])) },
    Column { heading: "TREND", width: Some(TREND_READINGS as u16), least_screen: 74, is_number: false, text: |_, row| trend(&row.trend) },
    Column { heading: "DROPS", width: Some(5), least_screen: 80, is_number: true, text: |_, row| short(row.dropped) },
    Column { heading: "REASON", width: Some(21), least_screen: 65, is_number: false, text: |_, row| row.socket.reason_code.unwrap_or_default().into() },
    Column { heading: "FLOW", width: None, least_screen: 120, is_number: false, text: |_, row| flow(&row.socket) },
];

pub fn draw(frame: &mut Frame<'_>, model: &mut Model) {
    let height = frame.area().height;
    let charts_height = match height {
        ..16 => 0,
        _ => (height / 5 + 1).min(10),
    };
    let detail_height = if height < 20 { 0 } else { DETAIL_HEIGHT };
    let heights = [
        Length(1),
        Length(charts_height),
        Fill(1),
        Length(detail_height),
        Length(1),
    ];
    let [title, charts, flows, detail, keys] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(title_line(model), title);
    draw_charts(frame, charts, model);
    draw_flows(frame, flows, model);
    if let Some(row) = model.flows.get(model.cursor()) {
        frame.render_widget(describe(&model.rates[row.process], row), detail);
    }
    let order = model.order;
    let help = format!("q quit   ↑↓ choose   p pause   s sort (by {order})");
    let footer = (model.problem.as_deref()).map_or(help.dim(), |problem| problem.red());
    frame.render_widget(footer, keys);
}

fn title_line(model: &Model) -> Line<'static> {
    let on_ring = model.flows.iter().filter(|row| row.socket.is_on_ring());
    let counts = format!(
        "  {}, {}, {} on a ring   spin hit rate {}",
        counted(model.rates.len() as u64, "process"),
        counted(model.flows.len() as u64, "socket"),
        on_ring.count(),
        share(model.spin_hits.latest(), model.sleeps.latest()),
    );
    let paused = if model.is_paused { "  PAUSED" } else { "" };
    Line::from(vec!["accel top".bold(), paused.red().bold(), counts.into()])
}

fn draw_charts(frame: &mut Frame<'_>, area: Rect, model: &Model) {
    let charts = [
        ("ring", &model.ring_bytes, bytes as fn(u64) -> String, RING),
        ("kernel", &model.kernel_bytes, bytes, KERNEL),
        ("spin hits", &model.spin_hits, short, Color::Cyan),
        ("sleeps", &model.sleeps, short, Color::Magenta),
        ("drops", &model.drops, short, Color::Red),
    ];
    let areas: [_; 5] = Layout::horizontal([16, 18, 18, 15, 14].map(Fill)).areas(area);
    for ((name, history, unit, colour), area) in charts.into_iter().zip(areas) {
        let block = Block::new().borders(Borders::LEFT | Borders::BOTTOM);
        let block = block.title(format!("{name} {}/s", unit(history.latest())));
        let inside = block.inner(area);
        let top = 8 * u64::from(inside.height);
        let line = Sparkline::default().data(levels(history, inside.width.into(), top));
        frame.render_widget(line.max(top).fg(colour).block(block), area);
    }
}

/// The last `count` values, padded on the left and scaled so that the greatest is `top`. Only
/// zero stays zero.
fn levels(history: &History, count: usize, top: u64) -> Vec<u64> {
    let recent = history.0.range(history.0.len().saturating_sub(count)..);
    let peak = recent.clone().copied().max().unwrap_or(0).max(1);
    let scale = |&value: &u64| (u128::from(value) * u128::from(top)).div_ceil(peak.into()) as u64;
    let padding = std::iter::repeat_n(0, count - recent.len());
    padding.chain(recent.map(scale)).collect()
}

fn trend(history: &History) -> String {
    // The full block would run into the row above.
    let levels = levels(history, TREND_READINGS, BARS.len() as u64 - 2);
    levels.iter().map(|&level| BARS[level as usize]).collect()
}

/// A count in at most five characters.
fn short(count: u64) -> String {
    let (mut value, mut prefixes) = (count as f64, "kMGTPE".chars());
    let mut text = count.to_string();
    while text.len() > 5
        && let Some(prefix) = prefixes.next()
    {
        value /= 1000.0;
        text = format!("{value:.*}{prefix}", usize::from(value < 99.9));
    }
    text
}

fn draw_flows(frame: &mut Frame<'_>, area: Rect, model: &mut Model) {
    if model.flows.is_empty() {
        return frame.render_widget(Paragraph::new(NO_FLOWS).wrap(Wrap { trim: true }), area);
    }
    let columns = || (COLUMNS.iter()).filter(|column| area.width >= column.least_screen);
    let cell = |column: &Column, text: String| match column.is_number {
        true => Cell::new(Line::from(text).right_aligned()),
        false => Cell::new(text),
    };
    // Rows past the last that could be in view are not worth making.
    let reach = model.cursor().max(model.table.offset()) + usize::from(area.height);
    let rows = model.flows.iter().take(reach).map(|row| {
        let process = &model.rates[row.process];
        let cells = columns().map(|column| cell(column, (column.text)(process, row)));
        let is_on_ring = row.socket.is_on_ring();
        Row::new(cells).fg(if is_on_ring { RING } else { KERNEL })
    });
    let widths = columns().map(|column| column.width.map_or(Fill(1), Length));
    let table = Table::new(rows, widths)
        .header(Row::new(columns().map(|column| cell(column, column.heading.into()))).bold())
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut model.table);
}

fn describe(process: &Process, row: &Flow) -> Paragraph<'static> {
    let socket = &row.socket;
    let [hits, sleeps] = [SpinHits, Sleeps].map(|counter| process.counters.get(counter));
    let mut lines = vec![flow(socket)];
    match why(socket) {
        Some(why) => lines.push(why),
        None => lines.push(format!(
            "on the {} ring, with {} queued to receive and {} to send",
            socket.path,
            bytes(socket.receive_queue),
            bytes(socket.send_queue)
        )),
    }
    lines.extend(socket.advice.map(|advice| format!("fix: {advice}")));
    lines.extend(drops(&socket.counters).map(|drops| format!("each second: {drops}")));
    let on_rings = drops(&process.ring_totals());
    lines.extend(on_rings.map(|drops| format!("its process's rings, each second: {drops}")));
    lines.push(format!(
        "its process's waits, each second: {hits} spin hits, {sleeps} sleeps"
    ));
    let title = format!(" {} fd {} ", name_of(process), socket.fd);
    Paragraph::new(lines.join("\n"))
        .wrap(Wrap { trim: true })
        .block(Block::new().borders(Borders::TOP).title(title))
}
