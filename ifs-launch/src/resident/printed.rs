//! Keeps a copy of what a task prints, so that `--once` can print it in the task's place.

use std::io::{self, ErrorKind};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::thread;

use ifs_proto::history::{MAX_PRINTED_BYTES, Printed};
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
use rustix::pipe::{self, PipeFlags};

use crate::task_link::{self, NULL_DEVICE};

#[derive(Default)]
pub struct Copy {
    /// This is `None` once it is not whole.
    pub printed: Option<Printed>,
    bytes: usize,
    /// Why some of the output has not reached its place.
    pub failure: Option<io::Error>,
}

impl Copy {
    fn add(&mut self, number: RawFd, bytes: &[u8]) {
        self.bytes += bytes.len();
        self.printed.take_if(|_| self.bytes > MAX_PRINTED_BYTES || number > 2);
        let Some(Printed { pieces, .. }) = &mut self.printed else { return };
        match pieces.last_mut().filter(|last| last.0 == number) {
            Some(last) => last.1.extend(bytes),
            None => pieces.push((number, bytes.into())),
        }
    }
}

/// Puts pipes in the place of the task's standard output and error, and of other pipes that it could write to. `read`
/// waits for a pipe's bytes, and is dropped once all have been passed on.
pub fn interpose(
    for_task: &mut Vec<(OwnedFd, Vec<RawFd>)>,
    read: impl Fn(&OwnedFd, &mut [u8]) -> Option<usize> + Clone + Send + 'static,
) -> io::Result<Arc<Mutex<Copy>>> {
    let mut places = Vec::<(OwnedFd, Vec<RawFd>)>::new();
    for (file, numbers) in for_task.iter_mut() {
        for number in numbers.extract_if(.., |number| [1, 2].contains(number)) {
            match places.first_mut().filter(|first| is_same_place(&first.0, file)) {
                Some(first) => first.1.push(number),
                None => places.push((file.try_clone()?, vec![number])),
            }
        }
    }
    let printed = Printed { pieces: Vec::new(), is_merged: places.iter().any(|place| place.1.len() > 1) };
    let copy = Arc::new(Mutex::new(Copy { printed: Some(printed), ..Copy::default() }));
    for (file, numbers) in for_task.iter_mut().filter(|given| !given.1.is_empty() && feeds_pipe(&given.0)) {
        places.push((file.try_clone()?, std::mem::take(numbers)));
    }
    for (place, numbers) in places {
        let ((ours, theirs), copy, read, number) =
            (pipe::pipe_with(PipeFlags::CLOEXEC)?, copy.clone(), read.clone(), numbers[0]);
        for_task.push((theirs, numbers));
        thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; MAX_PRINTED_BYTES];
            while let Some(count) = read(&ours, &mut buffer) {
                copy.lock().add(number, &buffer[..count]);
                if let Err(error) = task_link::write_all(&place, &buffer[..count]) {
                    let failure = Some(error).filter(|error| error.kind() != ErrorKind::BrokenPipe);
                    *copy.lock() = Copy { failure, ..Copy::default() };
                    break;
                }
            }
            // Closing a file of the pool publishes it, which must come before the task counts as ended.
            drop((place, ours));
            drop(read);
        })?;
    }
    Ok(copy)
}

/// What is thrown away is kept apart, so that it can be printed wherever the next caller wants it.
fn is_same_place(a: &OwnedFd, b: &OwnedFd) -> bool {
    let (Ok(a), Ok(b)) = (rustix::fs::fstat(a), rustix::fs::fstat(b)) else { return false };
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino) && a.st_rdev != NULL_DEVICE
}

fn feeds_pipe(file: &OwnedFd) -> bool {
    let is_pipe = rustix::fs::fstat(file).is_ok_and(|info| FileType::from_raw_mode(info.st_mode) == FileType::Fifo);
    is_pipe && rustix::fs::fcntl_getfl(file).is_ok_and(|flags| flags & OFlags::ACCMODE == OFlags::WRONLY)
}
