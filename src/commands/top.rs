//! `ifs top` shows the status again and again, with rates over the last interval.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use ifs_client::{Node, Status};
use ifs_launch::signals;
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde::Serialize;

use super::status::{backlog, node_columns, sort_by_name};
use crate::args::pool_choice::PoolChoice;
use crate::args::values;
use crate::output::{self, size};

#[derive(clap::Args)]
pub struct Args {
    /// Time between views
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = values::duration)]
    interval: Duration,
    /// Stop after N views [default: on a terminal, at q or Ctrl-C; else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print each view as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pool: PoolChoice,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    node: &'a Node,
    read_bytes_per_second: u64,
    written_bytes_per_second: u64,
    sent_bytes_per_second: u64,
    /// This counts from the daemon's start, and is missing before its first read.
    local_read_share: Option<f64>,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.pool.connect(&[])?;
    let mut look = || {
        client.status().map(|mut status| {
            sort_by_name(&mut status);
            status
        })
    };
    let (mut before, mut then) = (look()?, Instant::now());
    let (quit, quitting) = mpsc::channel();
    let on_signal = quit.clone();
    signals::on(&signals::ENDING, move |_| _ = on_signal.send(()))?;
    let screen = (io::stdout().is_terminal() && !args.json && args.count.is_none()).then(|| Screen::open(quit));
    if let Some(screen) = &screen {
        screen.draw(&view(&before, &rows(&before, &before, args.interval)))?;
    }
    for _ in 0..args.count.unwrap_or(if screen.is_some() { u64::MAX } else { 1 }) {
        if quitting.recv_timeout(args.interval).is_ok() {
            break;
        }
        let status = look()?;
        let rows = rows(&before, &status, std::mem::replace(&mut then, Instant::now()).elapsed());
        match &screen {
            Some(screen) => screen.draw(&view(&status, &rows))?,
            None if args.json => output::json(&serde_json::json!({"nodes": rows, "degraded": status.degraded}))?,
            None => output::line(view(&status, &rows))?,
        }
        before = status;
    }
    Ok(())
}

fn rows<'a>(before: &Status, now: &'a Status, elapsed: Duration) -> Vec<Row<'a>> {
    let read = |node: &Node| node.local_read_bytes + node.remote_read_bytes + node.global_read_bytes;
    let row = |node: &'a Node| {
        let old = before.nodes.iter().find(|old| old.name == node.name && old.mounted).unwrap_or(node);
        let rate = |bytes: &dyn Fn(&Node) -> u64| {
            (bytes(node).saturating_sub(bytes(old)) as f64 / elapsed.as_secs_f64()) as u64
        };
        Row {
            node,
            read_bytes_per_second: rate(&read),
            written_bytes_per_second: rate(&|node| node.written_bytes),
            sent_bytes_per_second: rate(&|node| node.sent_bytes),
            local_read_share: (read(node) > 0).then(|| node.local_read_bytes as f64 / read(node) as f64),
        }
    };
    now.nodes.iter().map(row).collect()
}

fn view(status: &Status, rows: &[Row]) -> String {
    let total = |figure: fn(&Row) -> u64| size(rows.iter().map(figure).sum());
    let lines = rows.iter().map(|row| {
        let rates = [row.read_bytes_per_second, row.written_bytes_per_second, row.sent_bytes_per_second].map(size);
        let share = row.local_read_share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
        node_columns(row.node).into_iter().chain(rates).chain([share, backlog(row.node)]).collect()
    });
    format!(
        "{}, {} of {} used, reading {}/s, writing {}/s, degraded: {}\n\n{}",
        output::count(rows.len(), "node"),
        total(|row| row.node.ram.used_bytes + row.node.ssd.used_bytes),
        total(|row| row.node.ram.size_bytes + row.node.ssd.size_bytes),
        total(|row| row.read_bytes_per_second),
        total(|row| row.written_bytes_per_second),
        status.degraded,
        output::table(&["NODE", "STATE", "RAM", "SSD", "READ/S", "WRITE/S", "SENT/S", "LOCAL", "UNSAVED"], lines),
    )
}

/// The terminal's alternate screen, with keys read as they are pressed. Dropping it puts all back.
struct Screen {
    keyboard: Option<Termios>,
}

impl Screen {
    fn open(quit: mpsc::Sender<()>) -> Self {
        let keyboard = termios::tcgetattr(io::stdin()).ok();
        if let Some(mut unbuffered) = keyboard.clone() {
            unbuffered.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &unbuffered);
            thread::spawn(move || {
                io::stdin().lock().bytes().map_while(Result::ok).find(|&key| key == b'q').map(|_| quit.send(()))
            });
        }
        let _ = write!(io::stdout(), "\x1b[?1049h\x1b[?7l");
        Self { keyboard }
    }

    fn draw(&self, view: &str) -> Result<()> {
        let height = termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_row).filter(|&rows| rows > 0);
        let lines: Vec<_> = view.lines().take(height.map_or(usize::MAX, usize::from)).collect();
        write!(io::stdout(), "\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))?;
        Ok(io::stdout().flush()?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?7h\x1b[?1049l").and_then(|()| io::stdout().flush());
        if let Some(keyboard) = &self.keyboard {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, keyboard);
        }
    }
}
