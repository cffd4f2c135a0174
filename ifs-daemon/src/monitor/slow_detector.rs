//! Measures this node's service time once a period, and decides from it whether the node is slow.
//!
//! The node probes the next few members. The quickest round trip is slow only if the fault is at this end, and the
//! replies bring the peers' own service times, so no node needs to hear from all.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ifs_proto::load::{SlowChange, SlowRule};
use ifs_proto::{Error, Nanos, NodeId, Result, rpc};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::forecast::Forecaster;
use super::slow_state::SlowState;
use crate::cluster::Cluster;
use crate::runtime::clock::{Instant, sleep, timeout};
use crate::stats::Stats;

const PEERS: usize = 3;
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Traffic above this, and near the most that the link has carried, explains a long round trip.
const BUSY_BYTES_PER_SECOND: f64 = 1e6;

/// A rule with the time at which it was set. Probes spread the newest, so nodes that join later get it too.
type DatedRule = (Nanos, SlowRule);

rpc! {
    /// The reply has the receiver's last service time, in seconds.
    Probe { rule: DatedRule } -> (DatedRule, Option<f64>), cancellable;
}

pub struct SlowDetector {
    /// Notified in each period in which this node is slow and the rule says to drain it.
    pub wants_drain: Notify,
    cluster: Arc<Cluster>,
    rule: watch::Sender<DatedRule>,
    record: Mutex<History>,
}

#[derive(Default)]
struct History {
    last_seconds: Option<f64>,
    service_seconds: Forecaster,
    slow_state: SlowState,
}

struct Counts {
    at: Instant,
    moved_bytes: u64,
    requests: u64,
    serving_nanos: u64,
}

impl Counts {
    fn of(stats: &Stats) -> Self {
        Self {
            at: Instant::now(),
            moved_bytes: stats.remote_read_bytes.get() + stats.sent_bytes.get(),
            requests: stats.served_requests.get(),
            serving_nanos: stats.serving_nanos.get(),
        }
    }
}

impl SlowDetector {
    pub fn start(cluster: &Arc<Cluster>, stats: &Arc<Stats>, rule: SlowRule) -> Arc<Self> {
        let slow_detector = Arc::new(Self {
            wants_drain: Notify::new(),
            cluster: cluster.clone(),
            rule: watch::Sender::new((Nanos::default(), rule)),
            record: Mutex::default(),
        });
        cluster.on(&slow_detector, |slow_detector, _, Probe { rule }| async move {
            slow_detector.adopt(rule);
            Ok((*slow_detector.rule.borrow(), slow_detector.record.lock().last_seconds))
        });
        cluster.runtime.jobs.spawn("monitor.probe_peers", slow_detector.clone().watch(stats.clone()));
        slow_detector
    }

    /// Returns the forecast service time, and whether the node is slow.
    pub fn state(&self) -> (Option<f64>, bool) {
        let record = self.record.lock();
        (record.service_seconds.forecast(), record.slow_state.is_slow())
    }

    /// Changes the rule, and returns it once every node that answers has it.
    pub async fn change(&self, change: SlowChange) -> Result<SlowRule> {
        let rule = change.applied_to(self.rule.borrow().1);
        rule.check().map_err(Error::failed)?;
        if change != SlowChange::default() {
            self.cluster.call_all(&Probe { rule: (self.cluster.net.clock.now(), rule) }).await;
        }
        Ok(rule)
    }

    fn adopt(&self, offered: DatedRule) {
        self.rule.send_if_modified(|rule| {
            let is_newer = offered.0 > rule.0;
            if is_newer {
                *rule = offered;
            }
            is_newer
        });
    }

    async fn watch(self: Arc<Self>, stats: Arc<Stats>) {
        let (mut rules, mut counts) = (self.rule.subscribe(), Counts::of(&stats));
        let (mut peers_seconds, mut peak_rate) = (Vec::new(), 0f64);
        loop {
            let (rule, begun) = (rules.borrow_and_update().1, Instant::now());
            tokio::select! {
                () = sleep(rule.period) => {}
                _ = rules.changed() => continue,
            }
            let late = begun.elapsed().saturating_sub(rule.period);
            let (round_trip, heard) = self.probe_peers().await;
            if !heard.is_empty() || round_trip.is_zero() {
                peers_seconds = heard;
            }
            let before = std::mem::replace(&mut counts, Counts::of(&stats));
            let store_nanos =
                (counts.serving_nanos - before.serving_nanos) / (counts.requests - before.requests).max(1);
            let seconds = (late + round_trip + Duration::from_nanos(store_nanos)).as_secs_f64();
            let rate = (counts.moved_bytes - before.moved_bytes) as f64 / (counts.at - before.at).as_secs_f64();
            peak_rate = peak_rate.max(rate);

            let mut record = self.record.lock();
            record.last_seconds = Some(seconds);
            record.service_seconds.observe(seconds);
            let was_slow = record.slow_state.is_slow();
            if rate < BUSY_BYTES_PER_SECOND.max(peak_rate / 2.0) {
                record.slow_state.observe(seconds, &peers_seconds, &rule);
            }
            match (was_slow, record.slow_state.is_slow()) {
                (false, true) => tracing::warn!(seconds, ?peers_seconds, "this node is slow, and gets no tasks"),
                (true, false) => tracing::warn!("this node is no longer slow"),
                _ => {}
            }
            if rule.drain && record.slow_state.is_slow() {
                self.wants_drain.notify_waiters();
            }
        }
    }

    /// Returns the quickest round trip, which is zero for a node alone, and the service times of the peers that
    /// answered.
    async fn probe_peers(&self) -> (Duration, Vec<f64>) {
        let routing = self.cluster.routing();
        // While the pool forms, every node knows only the founder.
        let others =
            || routing.view.up().map(|member| member.id).filter(|_| routing.view.phase != ifs_proto::Phase::Forming);
        let peers = others().filter(|&id| id > routing.me).chain(others().filter(|&id| id < routing.me));
        let answers = join_all(peers.take(PEERS).map(|peer| self.probe(peer))).await;
        let quickest = answers.iter().map(|answer| answer.0).min().unwrap_or_default();
        (quickest, answers.iter().filter_map(|answer| answer.1).collect())
    }

    async fn probe(&self, peer: NodeId) -> (Duration, Option<f64>) {
        let (request, begun) = (Probe { rule: *self.rule.borrow() }, Instant::now());
        match timeout(PROBE_TIMEOUT, self.cluster.call_once(peer, &request, Default::default())).await {
            Ok(Ok(((rule, seconds), _))) => {
                self.adopt(rule);
                (begun.elapsed(), seconds)
            }
            _ => (PROBE_TIMEOUT, None),
        }
    }
}
