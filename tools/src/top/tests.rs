use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use sockaccel_core::stats::{Counter, Reason, SocketCounter};

use super::model::Model;
use super::screen::draw;
use crate::reading::selection::Selection;
use crate::reading::snapshot::{Counters, Process, Socket};

fn socket(fd: i32, reason: Option<Reason>, counts: &[(SocketCounter, u64)]) -> Socket {
    let mut words = vec![0; SocketCounter::ALL.len()];
    (counts.iter()).for_each(|&(counter, count)| words[counter.index()] = count);
    Socket {
        id: fd as u64,
        fd,
        protocol: "tcp",
        local: "10.0.0.1:80".parse().ok(),
        peer: format!("10.0.0.2:500{fd}").parse().ok(),
        path: reason.map_or("xdp", |_| "kernel"),
        reason: reason.map(Reason::text),
        reason_code: reason.map(Reason::name),
        advice: reason.and_then(Reason::advice),
        counters: Counters::new(&words),
        ..Socket::default()
    }
}

/// Four readings, two seconds apart, of a flow that speeds up on a ring and a steady one that has none.
fn watched(command: &str) -> Model {
    use SocketCounter::{DroppedQueueFull, KernelBytesReceived, RingBytesSent};
    let (mut model, start) = (Model::default(), Instant::now());
    for step in 0..4 {
        let on_ring = [
            (RingBytesSent, step * step * 2_000_000),
            (DroppedQueueFull, step * 4),
        ];
        let process = Process {
            pid: 4321,
            command: command.into(),
            counters: Counters::new(&[step * 1_800_000, step * 200_000]),
            sockets: vec![
                socket(
                    3,
                    Some(Reason::Disabled),
                    &[(KernelBytesReceived, step * 3000)],
                ),
                socket(4, None, &on_ring),
            ],
            ..Process::default()
        };
        model.update(
            vec![process],
            &Selection::default(),
            start + Duration::from_secs(2 * step),
        );
    }
    model
}

fn screen(model: &mut Model, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw(frame, model)).unwrap();
    let rows = terminal
        .backend()
        .buffer()
        .content
        .chunks(width.max(1).into());
    let text = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
    text.map(|line| format!("{}\n", line.trim_end())).collect()
}

#[test]
fn everything_fits_in_80_by_24() {
    let mut model = watched("server");
    model.move_cursor(1);
    let screen = screen(&mut model, 80, 24);
    assert!(screen == include_str!("80x24.txt"), "it is now:\n{screen}");
}

#[test]
fn a_wide_screen_adds_pids_and_addresses() {
    let screen = screen(&mut watched("server"), 140, 40);
    let row = screen.lines().find(|line| line.contains(" xdp ")).unwrap();
    assert!(row.starts_with("   4321 server") && row.ends_with("tcp 10.0.0.1:80 to 10.0.0.2:5004"));
}

#[test]
fn the_cursor_follows_its_flow_when_the_order_changes() {
    let mut model = watched("server");
    model.move_cursor(100);
    assert_eq!((model.cursor(), model.flows[1].socket.fd), (1, 3));
    model.next_order();
    assert_eq!((model.cursor(), model.flows[0].socket.fd), (0, 3));
}

#[test]
fn any_size_is_drawn_and_a_name_stays_text() {
    for width in [0, 1, 7, 60, 300] {
        for height in [0, 1, 3, 16, 20, 90] {
            screen(&mut Model::default(), width, height);
            let text = screen(&mut watched("a\x1b[2J\n"), width, height);
            assert!(!text.replace('\n', "").contains(char::is_control));
            assert!(width < 60 || height < 16 || text.contains("a\\u{1b}[2J"));
        }
    }
    assert!(screen(&mut Model::default(), 80, 24).contains("accel run PROGRAM"));
}
