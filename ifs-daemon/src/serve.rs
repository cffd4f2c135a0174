//! Runs a node as a process's one daemon: it opens, joins, mounts, serves, and cleans up.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::Notify;

use crate::cluster::ExitReason;
use crate::config::Config;
use crate::control::Socket;
use crate::node::Node;
use crate::runtime;

/// What brings the kernel's requests to a node. Dropping it unmounts.
pub trait Mount: Sized {
    /// Makes the mount point if need be, clears a stale ifs mount from it, and refuses one that is busy or not empty.
    fn prepare(point: &Path) -> Result<()>;
    /// The mount table must show `socket` as the mount's source, because commands find the daemon that way.
    fn new(config: &Config, node: &Node, socket: &Path) -> Result<Self>;
    /// Waits until someone else has unmounted it.
    fn ended(&mut self) -> impl Future<Output = Result<()>>;
}

/// Ends [`serve`] from another thread.
#[derive(Default)]
pub struct Stop(Notify);

impl Stop {
    pub fn now(&self) {
        self.0.notify_one();
    }
}

/// Runs one node until `stop`, a drain or `ifs down`, then unmounts and cleans up.
pub fn serve<M: Mount>(config: Config, stop: &Stop) -> Result<()> {
    let name = config.name.clone();
    runtime::abort_on_panic(name.clone());
    M::prepare(&config.mount).with_context(|| name.clone())?;
    runtime::block_on(run::<M>(config, stop))?.context(name)
}

async fn run<M: Mount>(config: Config, stop: &Stop) -> Result<()> {
    let node = tokio::select! {
        node = Node::open(config.clone()) => node?,
        () = stop.0.notified() => return Ok(()),
    };
    let (mut socket, mut mounted) = (None, None::<M>);
    let outcome = tokio::select! {
        outcome = join_and_serve(&config, &node, &mut socket, &mut mounted) => outcome,
        () = stop.0.notified() => Ok(()),
    };
    drop(mounted);
    node.stop().await;
    outcome
}

async fn join_and_serve<M: Mount>(
    config: &Config,
    node: &Arc<Node>,
    socket: &mut Option<Socket>,
    mounted: &mut Option<M>,
) -> Result<()> {
    node.join().await?;
    let socket = socket.insert(Socket::listen(node.control.clone())?);
    let mounted = mounted.insert(M::new(config, node, &socket.path)?);
    tokio::select! {
        exit_reason = node.exit_reason() => match exit_reason {
            ExitReason::Stopped | ExitReason::Drained => Ok(()),
            ExitReason::Refused(cause) => bail!("cannot rejoin the pool: {cause}"),
        },
        ended = async {
            mounted.ended().await?;
            // Other nodes still need this one's records and bytes.
            tracing::info!("unmounted from outside; the node stays in the pool");
            std::future::pending().await
        } => ended,
    }
}
