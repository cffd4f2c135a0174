//! A network namespace per node, joined by a switch in another. None has a way out, and all end with the test.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::common::clean_command;

/// A shell that keeps a namespace alive, and runs commands in it.
struct Host(Child);

impl Host {
    fn new() -> Option<Self> {
        let mut command = clean_command("unshare");
        command.args(["--net", "sh", "-e"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut host = Self(command.spawn().ok()?);
        host.run("PATH=$PATH:/usr/sbin; ip link set lo up").map(|()| host)
    }

    fn run(&mut self, script: &str) -> Option<()> {
        writeln!(self.0.stdin.as_mut()?, "{script}; echo").ok()?;
        BufReader::new(self.0.stdout.as_mut()?).lines().next()?.ok().map(drop)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub struct Network {
    switch: Host,
    hosts: Vec<Host>,
}

impl Network {
    /// `None` where this user cannot make namespaces.
    pub fn new(seats: usize) -> Option<Self> {
        let (mut switch, mut hosts) = (Host::new()?, Vec::new());
        switch.run("ip link add switch up type bridge")?;
        for seat in 0..seats {
            let mut host = Host::new()?;
            switch
                .run(&format!("ip link add n{seat} master switch up type veth peer name eth0 netns {}", host.0.id()))?;
            host.run(&format!("ip link set eth0 up; ip address add {}/24 dev eth0", Self::address(seat)))?;
            hosts.push(host);
        }
        Some(Self { switch, hosts })
    }

    pub fn address(seat: usize) -> String {
        format!("10.99.0.{}", seat + 1)
    }

    pub fn command(&self, seat: usize, program: &Path) -> Command {
        let mut command = clean_command("nsenter");
        command.args(["--net", "--target", &self.hosts[seat].0.id().to_string()]).arg(program);
        command
    }

    pub fn connect(&mut self, seat: usize, connected: bool) {
        let change = if connected { "master switch" } else { "nomaster" };
        self.switch.run(&format!("ip link set n{seat} {change}")).unwrap();
    }
}
