//! Lays out the report as one page. It loads nothing and runs nothing, and maud escapes every name and command.

use anyhow::Result;
use ifs_proto::figures::{Figures, Span};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::plots;
use super::totals::{Totals, duration};
use crate::output::text;

pub fn render(figures: &Figures, totals: &Totals) -> Result<String> {
    let tasks = &figures.tasks;
    let key = |colour: &str, meaning: &str| html! { span.key { i class=(colour) {} (meaning) } };
    let plot = |name: &str, svg: String| html! { div.plot role="img" aria-label=(name) { (PreEscaped(svg)) } };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "ifs report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "ifs report" }
                dl { @for (name, value) in totals.lines() { div { dt { (name) } dd { (value) } } } }
                h2 { "Advice" }
                @if totals.advice.is_empty() { p { "The figures suggest no change." } }
                ul #advice { @for advice in &totals.advice { li { (text(advice)) } } }
                h2 { "Tasks by node" }
                @if tasks.count == 0 {
                    p { "No task has ended yet. Only those that " code { "ifs exec" } " starts are counted." }
                } @else {
                    @if plots::shows_each_task(figures) {
                        p { (key("main", "succeeded")) (key("failed", "failed")) }
                    } @else {
                        p { (key("main", "the stronger, the more tasks ran at once")) }
                    }
                    (plot("When each node ran tasks", plots::timeline(figures)?))
                }
                h2 { "Space" }
                p { (key("main", "held, without cached copies")) (key("warm", "the pool's size, where that is near")) }
                (plot("The bytes that the pool held over time", plots::space(figures, totals.peak_used_bytes)?))
                h2 { "Bytes read" }
                p { (key("main", "local")) (key("warm", "from other nodes")) (key("plain", "from the global file system")) }
                (plot("The bytes that each node read", plots::reads(figures)?))
                @if tasks.failed_count > 0 {
                    h2 { "Failed tasks" }
                    @if tasks.failed_count > tasks.failed.len() as u64 {
                        p { "These are the first " (tasks.failed.len()) " of " (tasks.failed_count) "." }
                    }
                    (table("failed", &tasks.failed))
                }
                @if tasks.count > 0 { h2 { "Slowest tasks" } (table("slowest", &tasks.slowest)) }
            }
        }
    };
    Ok(page.into_string())
}

fn table(id: &str, tasks: &[Span]) -> Markup {
    html! {
        table id=(id) {
            thead { tr { th { "Took" } th { "Began at" } th { "Node" } th { "Status" } th { "Command" } } }
            tbody {
                @for task in tasks {
                    tr {
                        td { (duration(task.seconds)) } td { (duration(task.start.max(0.0))) } td { (text(&task.node)) }
                        td { (task.status) } td { code { (text(&task.command)) } }
                    }
                }
            }
        }
    }
}
