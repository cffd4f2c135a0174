//! Kernel requests to the daemon's vfs. Internal to ifs: nothing here is stable.
#![doc(hidden)]

mod adapter;
mod convert;
mod mount;
mod notify;
mod pace;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ifs_daemon::{Config, Fate, Node, Socket};
use tokio::sync::Notify;

use mount::Mounted;

/// Ends [`serve`] from another thread.
#[derive(Default)]
pub struct Stop(Notify);

impl Stop {
    pub fn now(&self) {
        self.0.notify_one();
    }
}

/// Runs one node until `stop`, a drain or `ifs down`, then unmounts and cleans up.
///
/// Makes the mount point if need be, clears a stale ifs mount from it, and refuses one that is busy or not empty.
pub fn serve(config: Config, stop: &Stop) -> Result<()> {
    let name = config.name.clone();
    ifs_daemon::runtime::abort_on_panic(name.clone());
    mount::prepare(&config.mount).with_context(|| name.clone())?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(pace::threads()).enable_all().build()?;
    let outcome = runtime.block_on(run(config, stop)).context(name);
    // Threads may be stuck in the global file system.
    runtime.shutdown_background();
    outcome
}

async fn run(config: Config, stop: &Stop) -> Result<()> {
    let node = tokio::select! {
        node = Node::open(config.clone()) => node?,
        () = stop.0.notified() => return Ok(()),
    };
    let (mut socket, mut mounted) = (None, None);
    let outcome = tokio::select! {
        outcome = live(&config, &node, &mut socket, &mut mounted) => outcome,
        () = stop.0.notified() => Ok(()),
    };
    drop(mounted);
    node.stop().await;
    outcome
}

async fn live(
    config: &Config,
    node: &Arc<Node>,
    socket: &mut Option<Socket>,
    mounted: &mut Option<Mounted>,
) -> Result<()> {
    node.join().await?;
    let socket = socket.insert(Socket::listen(node.control.clone())?);
    let mounted = mounted.insert(Mounted::new(config, node.vfs.clone(), &socket.path)?);
    tokio::select! {
        fate = node.fate() => match fate {
            Fate::Stopped | Fate::Drained => Ok(()),
            Fate::Refused(cause) => bail!("cannot rejoin the pool: {cause}"),
        },
        ended = async {
            mounted.ended().await?;
            // Other nodes still need this one's records and bytes.
            tracing::info!("unmounted from outside; the node stays in the pool");
            std::future::pending().await
        } => ended,
    }
}
