//! The caller's terminal, which takes on the modes of its task's for as long as the task runs in the foreground.

use std::fs::File;
use std::io;
use std::thread;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::termios::{self, OptionalActions, SpecialCodeIndex, Termios};

use crate::task_link::{self, Modes, Window};

/// Nothing tells a job that runs in the background when it is brought to the foreground.
const BACKGROUND_POLL: Duration = Duration::from_millis(200);

pub struct Terminal {
    file: File,
    at_start: Modes,
    wanted: Modes,
    /// What to restore, while the task's modes are in force.
    saved: Option<Termios>,
}

impl Terminal {
    pub fn new(file: File) -> io::Result<Self> {
        let modes = Modes::of(&file)?;
        Ok(Self { file, at_start: modes, wanted: modes, saved: None })
    }

    pub fn modes(&self) -> Modes {
        self.wanted
    }

    pub fn window(&self) -> Window {
        termios::tcgetwinsize(&self.file)
            .map_or_else(|_| Window::default(), |size| Window { rows: size.ws_row, columns: size.ws_col })
    }

    pub fn follow(&mut self, modes: Modes) {
        self.wanted = modes;
        if modes == self.at_start {
            return self.restore();
        }
        let Some(mut settings) = termios::tcgetattr(&self.file).ok().filter(|_| !is_in_background(&self.file)) else {
            return;
        };
        self.saved.get_or_insert_with(|| settings.clone());
        modes.copy_to(&mut settings);
        (settings.special_codes[SpecialCodeIndex::VMIN], settings.special_codes[SpecialCodeIndex::VTIME]) = (1, 0);
        let _ = termios::tcsetattr(&self.file, OptionalActions::Now, &settings);
    }

    pub fn restore(&mut self) {
        if let Some(saved) = self.saved.take().filter(|_| !is_in_background(&self.file)) {
            let _ = termios::tcsetattr(&self.file, OptionalActions::Now, &saved);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.restore();
    }
}

fn is_in_background(terminal: &File) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Waits for what is typed. The key that ends input gives 0, and a hang-up `None`.
pub fn read_keys(terminal: &File, buffer: &mut [u8]) -> Option<usize> {
    loop {
        if task_link::await_ready(terminal, PollFlags::IN, None) != PollFlags::IN {
            return None;
        }
        match (!is_in_background(terminal)).then(|| rustix::io::read(terminal, &mut *buffer)) {
            Some(Ok(count)) => return Some(count),
            _ => thread::sleep(BACKGROUND_POLL),
        }
    }
}
