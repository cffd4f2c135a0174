//! Threads that repeat their jobs until they are told to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;

use crate::cluster::eventually;

#[derive(Default)]
pub struct Crew {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Crew {
    /// After each turn the thread rests for up to `rest`.
    pub fn add(&mut self, rest: Duration, mut random: Rng, mut job: impl FnMut(&mut Rng) + Send + 'static) {
        let stop = self.stop.clone();
        self.threads.push(thread::spawn(move || {
            while !stop.load(SeqCst) {
                job(&mut random);
                thread::park_timeout(rest.mul_f64(random.f64()));
            }
        }));
    }

    pub fn finish(mut self) {
        self.stop.store(true, SeqCst);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        eventually("every call returns", || self.threads.iter().all(JoinHandle::is_finished));
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}
