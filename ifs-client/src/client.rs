//! One connection to a daemon. Each command is a line of JSON, and so is each answer.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire::{Answer, Command, Identity, MAX_LINE_BYTES};
use crate::{Error, Mount, Result};

/// Longer than a failover, after which a live daemon answers one way or the other.
const QUERY_TIMEOUT: Duration = Duration::from_secs(45);

/// A lasting connection to the daemon of one mount.
///
/// A query waits at most 45 s. After [`Error::Unreachable`], connect again.
///
/// ```no_run
/// let mut client = ifs_client::Client::connect(ifs_client::Mount::from_env()?)?;
/// for node in client.status()?.nodes {
///     println!("{} is {}", node.name, node.state);
/// }
/// # Ok::<(), ifs_client::Error>(())
/// ```
#[derive(Debug)]
pub struct Client {
    mount: Mount,
    stream: BufReader<UnixStream>,
    /// Whether each device seen so far shows this pool: several of its nodes may be mounted on one machine.
    devices: HashMap<u64, bool>,
}

impl Client {
    /// Connects to the daemon that serves `mount`.
    pub fn connect(mount: Mount) -> Result<Self> {
        match UnixStream::connect(&mount.socket) {
            Ok(stream) => Ok(Self { devices: [(mount.device, true)].into(), mount, stream: BufReader::new(stream) }),
            Err(cause) => Err(Error::Unreachable { mount: mount.path().to_owned(), cause }),
        }
    }

    /// The mount that this client asks through.
    pub fn mount(&self) -> &Mount {
        &self.mount
    }

    /// Sends a control command that is answered quickly or never.
    #[doc(hidden)]
    pub fn query<T: DeserializeOwned>(&mut self, command: &impl Serialize) -> Result<T> {
        self.exchange(command, Some(QUERY_TIMEOUT), &mut |_, _| ())
    }

    /// Sends a control command and waits as long as it takes. Dropping the client cancels it.
    #[doc(hidden)]
    pub fn call<T: DeserializeOwned>(&mut self, command: &impl Serialize) -> Result<T> {
        self.exchange(command, None, &mut |_, _| ())
    }

    /// Like `call`; `progress` gets the bytes done and the total.
    #[doc(hidden)]
    pub fn call_with_progress<T: DeserializeOwned>(
        &mut self,
        command: &impl Serialize,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<T> {
        self.exchange(command, None, &mut progress)
    }

    /// The socket; shutting it down cancels a call from another thread.
    #[doc(hidden)]
    pub fn socket(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    /// Whether files with this `st_dev` are in the pool.
    #[doc(hidden)]
    pub fn holds_device(&mut self, device: u64) -> Result<bool> {
        if let Some(&known) = self.devices.get(&device) {
            return Ok(known);
        }
        let other = Mount::all()?.into_iter().find(|mount| mount.device == device);
        let theirs = other.and_then(|mount| Self::connect(mount).ok()?.query::<Identity>(&Command::Identify).ok());
        let same = match theirs {
            Some(theirs) => theirs.pool_dir == self.query::<Identity>(&Command::Identify)?.pool_dir,
            None => false,
        };
        self.devices.insert(device, same);
        Ok(same)
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        command: &impl Serialize,
        timeout: Option<Duration>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<T> {
        self.converse(command, timeout, progress).unwrap_or_else(|cause| {
            // A late answer must not pass for that of the next command.
            let _ = self.socket().shutdown(Shutdown::Both);
            let cause = match cause.kind() {
                ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "it does not answer"),
                _ => cause,
            };
            Err(Error::Unreachable { mount: self.mount.path().to_owned(), cause })
        })
    }

    fn converse<T: DeserializeOwned>(
        &mut self,
        command: &impl Serialize,
        timeout: Option<Duration>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> io::Result<Result<T>> {
        let mut line = serde_json::to_vec(command)?;
        line.push(b'\n');
        self.socket().set_read_timeout(timeout)?;
        self.socket().set_write_timeout(timeout)?;
        self.socket().write_all(&line)?;
        loop {
            line.clear();
            if (&mut self.stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"));
            }
            match serde_json::from_slice(&line)? {
                Answer::Progress { done_bytes, total_bytes } => progress(done_bytes, total_bytes),
                Answer::Done(value) => return Ok(Ok(value)),
                Answer::Failed(reason) => return Ok(Err(Error::Refused { reason })),
            }
        }
    }
}
