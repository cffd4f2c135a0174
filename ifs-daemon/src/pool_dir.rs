//! The pool folder on the global file system: the key, and the addresses through which a daemon finds the pool.
//!
//! Files appear whole, by link or rename. The leader rewrites the contacts with a new `beat` every two seconds, so
//! whether a pool has ended shows without comparing clocks. The file system may hang, so the methods that are
//! not `async` must be called in a blocking job.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ifs_proto::limits::PROTOCOL_VERSION;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::runtime::Runtime;
use crate::runtime::clock::sleep;

pub const BEAT: Duration = Duration::from_secs(2);
/// A pool whose contacts have not changed for this long has ended. It is longer than a beat and an election together.
pub const ENDED_AFTER: Duration = Duration::from_secs(6);
/// How often a call is made while the file system answers from an outdated cache.
const MAX_TRIES: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contacts {
    pub protocol: u32,
    /// A random number that tells this pool from earlier ones in the same folder.
    pub pool: u64,
    pub beat: u64,
    pub addresses: Vec<SocketAddr>,
}

impl Contacts {
    pub fn new(runtime: &Runtime, pool: u64, addresses: Vec<SocketAddr>) -> Self {
        Self { protocol: PROTOCOL_VERSION, pool, beat: runtime.random().u64(..1 << 48), addresses }
    }

    pub fn without(&self, address: SocketAddr) -> Self {
        Self { addresses: self.addresses.iter().copied().filter(|&other| other != address).collect(), ..*self }
    }

    /// Tells whether all the addresses are this host's and nothing listens on them, so that the pool must have ended.
    pub fn are_vacant(&self) -> bool {
        self.addresses.iter().all(|address| UdpSocket::bind(address).is_ok())
    }
}

#[derive(Clone, Debug)]
pub struct PoolDir(pub PathBuf);

impl PoolDir {
    pub fn create(path: &Path) -> Result<Self> {
        let made = || -> Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            ensure!(fs::metadata(path)?.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
            if fs::read_dir(path)?.next().is_none() {
                fs::set_permissions(path, Permissions::from_mode(0o700))?;
            }
            ensure!(fs::metadata(path)?.mode() & 0o022 == 0, "others can write to it; name a folder of its own");
            Ok(())
        };
        let dir = Self(path.to_owned());
        dir.retry_if_stale(made).with_context(|| format!("cannot use the pool folder {path:?}"))?;
        Ok(dir)
    }

    /// Reads the pool's key, which the first daemon to come makes.
    pub fn key<K: Serialize + DeserializeOwned>(&self, generate: impl Fn() -> Result<K>) -> Result<K> {
        if !self.0.join("key").exists() {
            self.create_file("key", &generate()?)?;
        }
        // An NFS client that has just seen the name missing may go on saying so after another host has made it.
        for _ in 0..MAX_TRIES {
            match self.read("key")? {
                Some(key) => return Ok(key),
                None => self.revalidate(),
            }
        }
        bail!("the pool's key has vanished from {:?}", self.0)
    }

    pub fn contacts(&self) -> Result<Option<Contacts>> {
        self.read("contacts")
    }

    /// Makes `contacts` the folder's pool, in place of the pool `ended`. Of racing daemons, one succeeds.
    pub fn claim(&self, contacts: &Contacts, ended: Option<&Contacts>) -> Result<bool> {
        let Some(ended) = ended else { return self.create_file("contacts", contacts) };
        let marker = format!("ended-{}", ended.beat);
        if !self.create_file(&marker, &())? {
            return Ok(false);
        }
        let won = self.contacts()?.as_ref() == Some(ended);
        if won {
            self.staged(contacts)?.persist(self.0.join("contacts"))?;
        }
        fs::remove_file(self.0.join(marker))?;
        Ok(won)
    }

    pub fn refresh(&self, contacts: &Contacts) -> Result<()> {
        if self.holds(contacts.pool)? {
            self.staged(contacts)?.persist(self.0.join("contacts"))?;
        }
        Ok(())
    }

    pub fn end(&self, pool: u64) -> Result<()> {
        if self.holds(pool)? {
            fs::remove_file(self.0.join("contacts"))?;
        }
        Ok(())
    }

    /// Reads the contacts in a blocking job.
    pub async fn fetch_contacts(&self, runtime: &Runtime) -> Result<Option<Contacts>> {
        let dir = self.clone();
        runtime.jobs.blocking("pool_dir.read", move || dir.contacts()).await?
    }

    /// Tells whether the pool is gone, which can take watching the folder for [`ENDED_AFTER`].
    pub async fn has_ended(&self, runtime: &Runtime, pool: u64) -> Result<bool> {
        let before = self.fetch_contacts(runtime).await?;
        let Some(before) = before.filter(|contacts| contacts.pool == pool && !contacts.are_vacant()) else {
            return Ok(true);
        };
        sleep(ENDED_AFTER).await;
        Ok(self.fetch_contacts(runtime).await?.is_none_or(|after| after == before || after.pool != pool))
    }

    fn holds(&self, pool: u64) -> Result<bool> {
        Ok(self.contacts()?.is_some_and(|contacts| contacts.pool == pool))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.0.join(name);
        let read = || -> Result<Option<T>> {
            let file = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                opened => opened?,
            };
            ensure!(file.metadata()?.mode() & 0o077 == 0, "others can read it; remove it, or `chmod 600` it");
            let mut text = Vec::new();
            file.take(1 << 20).read_to_end(&mut text)?;
            Ok(Some(serde_json::from_slice(&text)?))
        };
        self.retry_if_stale(read).with_context(|| format!("cannot use the pool's {name} file {path:?}"))
    }

    fn staged(&self, value: &impl Serialize) -> Result<NamedTempFile> {
        let write = || {
            let mut file = NamedTempFile::new_in(&self.0)?;
            file.write_all(&serde_json::to_vec(value)?)?;
            file.as_file().sync_data()?;
            Ok(file)
        };
        self.retry_if_stale(write).with_context(|| format!("cannot write in {:?}", self.0))
    }

    /// NFS gives ESTALE for a file that another host has replaced meanwhile, as the leader does with the contacts.
    fn retry_if_stale<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        let is_stale = |cause: &io::Error| cause.kind() == ErrorKind::StaleNetworkFileHandle;
        for _ in 1..MAX_TRIES {
            match call() {
                Err(error) if error.downcast_ref().is_some_and(is_stale) => self.revalidate(),
                outcome => return outcome,
            }
        }
        call()
    }

    /// Opening a folder makes an NFS client ask the server whether the names that it has cached still hold.
    fn revalidate(&self) {
        let _ = fs::read_dir(&self.0);
    }

    fn create_file(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        match self.staged(value)?.persist_noclobber(self.0.join(name)) {
            Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => Ok(false),
            persisted => Ok(persisted.map(|_| true)?),
        }
    }
}
