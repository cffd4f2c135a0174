//! One node: starts the layers in order, joins the pool, has each layer do its part in every phase of a membership
//! change, and stops.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow};
use ifs_proto::history::{Beginning, Ending};
use ifs_proto::tasks::TaskId;
use ifs_proto::{Body, Change, Inode, InodeId, MemberState, Phase, Profile, Result, Routing, SharedInode};

use crate::Config;
use crate::attach::Attachments;
use crate::calls::Calls;
use crate::checkpoint::Checkpoints;
use crate::cluster::{self, Cluster, ExitReason};
use crate::control::Control;
use crate::history::History;
use crate::monitor::Monitor;
use crate::namespace::Namespace;
use crate::net::{Key, Net, Sockets, Transport};
use crate::pool_dir::PoolDir;
use crate::remake::Remake;
use crate::runtime::clock::{sleep, timeout};
use crate::runtime::{JobSupervisor, Runtime, Simulation};
use crate::slots::Slots;
use crate::stats::Stats;
use crate::store::Store;
use crate::tasks::Tasks;
use crate::transfer::Transfer;
use crate::vfs::Vfs;

const STOP_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Node {
    pub runtime: Arc<Runtime>,
    pub vfs: Arc<Vfs>,
    pub calls: Arc<Calls>,
    pub control: Arc<Control>,
    config: Config,
    founder: bool,
    transfer: Arc<Transfer>,
    attachments: Arc<Attachments>,
    checkpoints: Arc<Checkpoints>,
}

impl Node {
    /// Finds the pool and opens the store. Call [`Self::join`] next, and [`Self::stop`] whatever comes of that.
    pub async fn open(config: Config) -> anyhow::Result<Arc<Self>> {
        let (runtime, path) = (Runtime::new(None), config.pool_dir.clone());
        let key = runtime.jobs.blocking("pool_dir.open", move || PoolDir::create(&path)?.key(Key::generate)).await??;
        let sockets = Sockets::bind(runtime.clone(), config.listen, config.ports.as_ref(), &key)?;
        Self::start(config, Net::start(runtime, Arc::new(sockets))).await
    }

    /// Does what [`Self::open`] does, on a simulator's machine and network.
    pub async fn simulated(
        config: Config,
        simulation: Arc<dyn Simulation>,
        transport: impl FnOnce(JobSupervisor) -> Arc<dyn Transport>,
    ) -> anyhow::Result<Arc<Self>> {
        let runtime = Runtime::new(Some(simulation));
        PoolDir::create(&config.pool_dir)?;
        let transport = transport(runtime.jobs.clone());
        Self::start(config, Net::start(runtime, transport)).await
    }

    async fn start(config: Config, net: Arc<Net>) -> anyhow::Result<Arc<Self>> {
        let (runtime, pool_dir) = (net.runtime.clone(), PoolDir(config.pool_dir.clone()));
        let found = timeout(config.join_timeout, cluster::discover(&net, &pool_dir)).await;
        let found = found
            .map_err(|_| anyhow!("the pool in {:?} is running, but its nodes cannot be reached", config.pool_dir))??;
        let (pool, stats) = (found.contacts.pool, Arc::<Stats>::default());
        let store = match Store::open(&runtime, config.clone(), pool, stats.clone()).await {
            Err(error) if found.founder => {
                let _ = runtime.jobs.blocking("pool_dir.end", move || pool_dir.end(pool)).await;
                return Err(error);
            }
            opened => opened?,
        };
        let namespace = Namespace::start(Slots::start(Cluster::new(net, pool_dir, found.contacts)));
        let transfer = Transfer::start(namespace, Arc::new(store), stats);
        let vfs = Vfs::start(transfer.clone(), &config);
        let watched = transfer.clone();
        runtime.manage_heap(move || {
            let records = watched.namespace.slots.lock().table.inodes.len() as u64;
            (records << 32) ^ watched.stats.served_requests.get()
        });
        let history = History::start(&config, transfer.clone(), vfs.clone());
        let monitor = Monitor::start(&transfer.cluster, &transfer.stats, config.slow, config.tasks.cores);
        let tasks = Tasks::start(&config, transfer.clone(), monitor, history.clone());
        let attachments = Attachments::start(&config, transfer.clone(), vfs.clone());
        let checkpoints = Checkpoints::start(transfer.clone(), history.clone());
        let remake = Remake::start(&config, transfer.clone(), vfs.clone(), tasks.clone());
        let calls = Arc::new(Calls { vfs: vfs.clone(), history, remake: remake.clone() });
        let control = Control::start(
            config.clone(),
            vfs.clone(),
            transfer.clone(),
            attachments.clone(),
            checkpoints.clone(),
            tasks,
            remake,
        );
        let founder = found.founder;
        Ok(Arc::new(Self { runtime, vfs, calls, control, config, founder, transfer, attachments, checkpoints }))
    }

    /// Records `work` as a task that has no process, for a simulator. Its files are its redirections.
    pub async fn record_task(&self, id: TaskId, beginning: Beginning, work: impl Future<Output = u8>) {
        let recording = self.calls.history.begin(id, beginning).await;
        recording.end(Ending { status: work.await, ..Ending::default() }).await;
    }

    /// Joins the pool, or founds it, and returns when it serves files.
    pub async fn join(self: &Arc<Self>) -> anyhow::Result<()> {
        tokio::select! {
            entered = self.enter() => entered,
            error = self.checkpoints.restore_failed(&self.config) => Err(error),
        }
    }

    async fn enter(self: &Arc<Self>) -> anyhow::Result<()> {
        let (config, cluster, store) = (&self.config, &self.transfer.cluster, &self.transfer.store);
        let profile = Profile {
            name: config.name.clone(),
            address: cluster.net.address,
            hostname: self.runtime.hostname(),
            mount: config.mount.clone().into(),
            labels: config.labels.clone(),
            capacity_bytes: store.space().iter().map(|tier| tier.size_bytes).sum(),
            resources: self.control.tasks.capacity,
            machine: self.control.tasks.monitor.forecast().machine,
            incarnation: self.runtime.random().u64(..),
        };
        if self.founder {
            let first_id = self.checkpoints.choose(config).await?;
            cluster.found(&profile, first_id, config.expect, config.replicas).await.context("cannot start the pool")?;
        }
        let formed = async {
            store.set_id(cluster.join(profile, store.earlier_id()).await?)?;
            anyhow::Ok(cluster.wait_for_view(|now| now.view.phase != Phase::Forming).await)
        };
        let formed = timeout(config.join_timeout, formed).await.map_err(|_| self.too_few())??;
        let loads = formed.view.phase == Phase::Loading && formed.view.ring.contains(&formed.me);
        let was_restored = loads && self.load(&formed).await?;
        self.runtime.jobs.spawn("node.follow_phases", self.clone().follow_phases());
        // Loading a checkpoint takes as long as it takes, but not if a node is gone.
        while timeout(Duration::from_secs(1), cluster.wait_for_view(|now| now.view.phase != Phase::Loading))
            .await
            .is_err()
        {
            cluster
                .wait_for_lease()
                .await
                .and_then(|()| cluster.check_members())
                .context("a node failed while the pool was starting")?;
        }
        cluster.wait_for_lease().await?;
        Ok(self.attachments.begin(was_restored).await?)
    }

    fn too_few(&self) -> anyhow::Error {
        let (view, waited) = (&self.transfer.cluster.routing().view, self.config.join_timeout);
        match view.members.len().max(self.transfer.cluster.members.load(Relaxed) as usize) {
            0 => anyhow!("the pool's leader did not admit this node within {waited:?}"),
            joined => anyhow!("only {joined} of {} expected nodes joined within {waited:?}", view.expect),
        }
    }

    /// Loads this node's share of the records that the pool starts with. Returns whether they come from a checkpoint.
    async fn load(&self, routing: &Routing) -> anyhow::Result<bool> {
        let was_restored = self.checkpoints.restore(routing).await?;
        if !was_restored && routing.view.ring.first() == Some(&routing.me) {
            let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            let body = Body::Directory { parent: InodeId::ROOT, home: None };
            let root = Inode::new(libc::S_IFDIR | 0o755, uid, gid, body, self.transfer.cluster.net.clock.now());
            self.transfer
                .namespace
                .slots
                .load(vec![Change::Inode(InodeId::ROOT, Some(SharedInode::new(root)))])
                .await?;
        }
        Ok(was_restored)
    }

    /// Does the work of each phase, and drops it as soon as the leader begins another.
    async fn follow_phases(self: Arc<Self>) {
        let cluster = &self.transfer.cluster;
        loop {
            let routing = cluster.routing();
            let work = async {
                while let Err(error) = self.run_phase(&routing).await {
                    tracing::info!(%error, phase = ?routing.view.phase, "cannot finish the phase yet");
                    sleep(Duration::from_millis(100)).await;
                }
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = work => {}
                _ = cluster.wait_for_view(|now| now.view.since != routing.view.since) => {}
            }
        }
    }

    async fn run_phase(&self, routing: &Routing) -> Result<()> {
        let (transfer, namespace) = (&self.transfer, &self.transfer.namespace);
        let draining = routing.view.member(routing.me).is_some_and(|me| me.state == MemberState::Draining);
        transfer.store.closed.store(draining, Relaxed);
        namespace.slots.run_phase(routing).await?;
        namespace.run_phase(routing).await?;
        self.calls.history.run_phase(routing).await?;
        transfer.cluster.finish_phase(routing.view.since);
        transfer.run_phase(routing).await;
        self.calls.remake.run_phase(routing).await;
        if draining && routing.view.phase == Phase::Steady {
            self.control.retire().await?;
        }
        Ok(())
    }

    pub fn routing(&self) -> Arc<Routing> {
        self.transfer.cluster.routing()
    }

    /// Waits until the pool wants this daemon to end.
    pub async fn exit_reason(&self) -> ExitReason {
        self.transfer.cluster.exit_reason().await
    }

    /// Stops all jobs and removes the store. To the rest of the pool, this is a death unless the node was drained.
    pub async fn stop(&self) {
        let cluster = &self.transfer.cluster;
        let _ = timeout(STOP_TIMEOUT, self.control.finish()).await;
        let routing = cluster.routing();
        let alone = routing.view.live().all(|member| member.id == routing.me) && routing.view.is_live(routing.me);
        if alone || self.founder && matches!(routing.view.phase, Phase::Forming | Phase::Loading) {
            cluster.end_pool().await;
        } else if !cluster.is_ending() {
            let _ = timeout(STOP_TIMEOUT, self.transfer.namespace.slots.wait_for_backup()).await;
        }
        self.halt().await;
        let Transfer { namespace, store, .. } = &*self.transfer;
        let waits = [namespace.slots.lock_waits(), namespace.lock_waits(), self.vfs.lock_waits(), store.lock_waits()];
        let [table, cache, kernel, cells] = waits.map(|waited| waited.as_micros());
        tracing::info!(table, cache, kernel, cells, "microseconds spent waiting for locks");
        self.transfer.store.remove();
    }

    /// Falls silent and stops all jobs, but leaves the store, as a death does.
    pub async fn halt(&self) {
        self.transfer.cluster.net.close();
        let stuck = self.runtime.jobs.stop(STOP_TIMEOUT).await;
        if !stuck.is_empty() {
            tracing::warn!(?stuck, "leaving jobs behind that are stuck in a system call");
        }
    }
}
