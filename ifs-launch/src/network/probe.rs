//! Finds out whether UDP passes between this machine and others, before a pool comes to depend on it.
//!
//! A probe carries a token that only the nodes of this start know, and nothing else is answered. All of it runs on the
//! calling thread, because a process with other threads cannot enter a user namespace afterwards.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// QUIC needs packets of this size to pass.
const PACKET_BYTES: usize = 1200;
const RESEND: Duration = Duration::from_millis(100);
/// A packet is one of these bytes, the number of the peer that is being asked, and the token.
const QUESTION: u8 = b'?';
const ANSWER: u8 = b'!';
const HEADER_BYTES: usize = 2;
pub const MAX_PEERS: usize = 32;

pub struct Prober {
    token: String,
    ports: Option<RangeInclusive<u16>>,
    listeners: Vec<UdpSocket>,
}

impl Prober {
    /// Listens on those of `addresses` that can be used, and fails if none can.
    pub fn listen(addresses: &[IpAddr], ports: Option<RangeInclusive<u16>>, token: String) -> Result<Self> {
        let (mut listeners, mut failure) = (Vec::new(), None);
        for &ip in addresses {
            match bind(ip, ports.as_ref()) {
                Ok(listener) => listeners.push(listener),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match failure {
            Some(error) if listeners.is_empty() => Err(error),
            _ => Ok(Self { token, ports, listeners }),
        }
    }

    /// Gives the port on which this machine answers at `ip`.
    pub fn port_at(&self, ip: IpAddr) -> Option<u16> {
        Some(self.listener_at(ip)?.local_addr().ok()?.port())
    }

    fn listener_at(&self, ip: IpAddr) -> Option<&UdpSocket> {
        self.listeners.iter().find(|listener| listener.local_addr().is_ok_and(|own| own.ip() == ip))
    }

    /// Answers probes until `input` can be read.
    pub fn answer_until_readable(&self, input: BorrowedFd) -> io::Result<()> {
        while !self.wait(input, None)? {
            self.listeners.iter().for_each(|listener| self.drain(listener, &mut []));
        }
        Ok(())
    }

    /// Asks `peers` from the address `own`, and gives the index of one that has not answered within `patience`.
    pub fn find_silent(&self, own: IpAddr, peers: &[SocketAddr], patience: Duration) -> Result<Option<usize>> {
        // A firewall admits answers to the port that asked. Were that the listener's, it would admit the peers' questions
        // too, and seem open. Only a range of one port leaves no other.
        let listener = self.listener_at(own).context("the launcher named an address that this node lacks")?;
        let asker = bind(own, self.ports.as_ref()).or_else(|_| listener.try_clone())?;
        let (begun, mut answered) = (Instant::now(), vec![false; peers.len().min(MAX_PEERS)]);
        let mut next_round = begun;
        while answered.contains(&false) && begun.elapsed() < patience {
            if Instant::now() >= next_round {
                next_round = Instant::now() + RESEND;
                for (index, peer) in peers.iter().enumerate().filter(|(index, _)| answered.get(*index) == Some(&false))
                {
                    // A packet that cannot be sent is one more that gets no answer.
                    let _ = asker.send_to(&self.packet(QUESTION, index as u8), peer);
                }
            }
            self.wait(asker.as_fd(), Some(RESEND))?;
            self.listeners.iter().chain([&asker]).for_each(|socket| self.drain(socket, &mut answered));
        }
        Ok(answered.iter().position(|&answered| !answered))
    }

    /// Waits until a listener or `other` can be read, and says whether `other` can.
    fn wait(&self, other: BorrowedFd, time: Option<Duration>) -> io::Result<bool> {
        let all = [other].into_iter().chain(self.listeners.iter().map(AsFd::as_fd));
        let mut all: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let time = time.and_then(|time| Timespec::try_from(time).ok());
        rustix::io::retry_on_intr(|| poll(&mut all, time.as_ref()))?;
        Ok(!all[0].revents().is_empty())
    }

    /// Answers the questions that have arrived, and records the answers. A flood cannot keep it from returning.
    fn drain(&self, socket: &UdpSocket, answered: &mut [bool]) {
        let mut packet = [0; PACKET_BYTES];
        for _ in 0..4 * MAX_PEERS {
            let Ok((length, sender)) = socket.recv_from(&mut packet) else { return };
            match packet {
                _ if length < PACKET_BYTES || !packet[HEADER_BYTES..].starts_with(self.token.as_bytes()) => (),
                [QUESTION, index, ..] => _ = socket.send_to(&self.packet(ANSWER, index), sender),
                [ANSWER, index, ..] => answered.get_mut(usize::from(index)).into_iter().for_each(|it| *it = true),
                _ => (),
            }
        }
    }

    fn packet(&self, kind: u8, index: u8) -> Vec<u8> {
        let mut packet = [&[kind, index], self.token.as_bytes()].concat();
        packet.resize(PACKET_BYTES, 0);
        packet
    }
}

fn bind(ip: IpAddr, ports: Option<&RangeInclusive<u16>>) -> Result<UdpSocket> {
    let socket = ifs_daemon::bind_udp(ip, ports, std::process::id() as usize)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
