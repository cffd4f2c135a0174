//! Opens sockets on a port that the site's firewall lets through.

use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};

/// How many ports are tried for one that is free for TCP as well.
const TRIES: usize = 16;

/// Does what [`bind_udp`] does, and listens for TCP on the same port if it finds one that allows that.
pub fn bind_both(
    ip: IpAddr,
    ports: Option<&RangeInclusive<u16>>,
    random: usize,
) -> Result<(UdpSocket, Option<TcpListener>)> {
    for skipped in 0..TRIES {
        let udp = bind_udp(ip, ports, random.wrapping_add(skipped))?;
        if let Ok(tcp) = TcpListener::bind(udp.local_addr()?) {
            return Ok((udp, Some(tcp)));
        }
    }
    Ok((bind_udp(ip, ports, random)?, None))
}

/// Takes a free port of `ports`, or else any. `random` says where in the range the search begins, so that daemons
/// that share a machine seldom try the same ports.
pub fn bind_udp(ip: IpAddr, ports: Option<&RangeInclusive<u16>>, random: usize) -> Result<UdpSocket> {
    let failed = || format!("cannot listen on {ip}");
    let Some(ports) = ports else { return UdpSocket::bind((ip, 0)).with_context(failed) };
    for port in ports.clone().cycle().skip(random % ports.len().max(1)).take(ports.len()) {
        match UdpSocket::bind((ip, port)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => (),
            bound => return bound.with_context(failed),
        }
    }
    bail!("{}: every UDP port from {} to {} is taken; give --ports a wider range", failed(), ports.start(), ports.end())
}
