//! The cables between a lab's hosts, and cutting them.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use marline_model::net::Family;

use crate::topology::{Role, on_subnet};
use crate::{Host, Lab};

/// A way for a host to lose the LAN. Its programs run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Its link stays up, and no packet passes.
    Silent,
    /// Its link loses carrier, as when the cable is pulled.
    Carrier,
}

impl Host<'_> {
    /// Runs `ip` commands, one a line, in the host's network.
    pub fn ip(&self, commands: &str) -> Result<String> {
        let mut ip = Command::new(self.lab.dir.join("bin/ip"));
        self.in_network(|| crate::run(ip.args(["-batch", "-"]), commands))?.with_context(|| format!("on {}", self.role))
    }

    pub fn is_on_lan(&self) -> bool {
        !matches!(self.role, Role::Lan | Role::Client)
    }

    /// The host's port on the switch has its name.
    fn port(&self) -> Result<String> {
        ensure!(self.is_on_lan(), "{} has no link to the LAN", self.role);
        Ok(self.name())
    }

    pub fn fail(&self, failure: Failure) -> Result<()> {
        let change = if failure == Failure::Silent { "nomaster" } else { "down" };
        self.lab.at(Role::Lan).ip(&format!("link set dev {} {change}", self.port()?)).map(drop)
    }

    /// Undoes any failure. A repeated call does nothing.
    pub fn heal(&self) -> Result<()> {
        self.lab.at(Role::Lan).ip(&format!("link set dev {} master switch up", self.port()?)).map(drop)
    }

    /// Sets those of the settings under `/proc/sys/net` that the kernel has.
    fn set(&self, settings: &[(&str, &str)]) -> Result<()> {
        let set = |(name, value): &(&str, &str)| match fs::write(format!("/proc/sys/net/{name}"), value) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot set {name} on {}", self.role)),
        };
        self.in_network(|| settings.iter().try_for_each(set))?
    }
}

pub(crate) fn connect(lab: &Lab) -> Result<()> {
    let (lan, router, client) = (lab.at(Role::Lan), lab.at(Role::Router), lab.at(Role::Client));
    for host in lab.hosts() {
        // A new namespace copies some settings from the machine. Addresses are unique, and usable at once.
        let forwards = if host.role == Role::Router { "1" } else { "0" };
        host.set(&[
            ("ipv4/ip_forward", forwards),
            ("ipv6/conf/all/forwarding", forwards),
            ("ipv6/conf/default/accept_dad", "0"),
        ])?;
    }
    lan.set(
        &["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables", "bridge/bridge-nf-call-arptables"]
            .map(|it| (it, "0")),
    )?;
    lan.set(&[("ipv6/conf/default/disable_ipv6", "1")])?;
    lan.ip("link add switch up type bridge")?;
    router.ip(&format!("link add eth1 up type veth peer name eth0 netns {}", client.pid()?))?;

    for host in lab.hosts().filter(|host| host.role != Role::Lan) {
        if let Ok(port) = host.port() {
            lan.ip(&format!("link add name {port} master switch up type veth peer name eth0 netns {}", host.pid()?))?;
        }
        let mut commands = String::from("link set lo up\nlink set eth0 up\n");
        for &family in lab.spec.families.list() {
            commands += &format!("address add {} dev eth0\n", host.role.address(family));
            // The router has no default route, so nothing leads further.
            commands += &match host.role {
                Role::Router => format!("address add {} dev eth1\n", behind_router(family)),
                Role::Client => format!("route add default via {}\n", behind_router(family).addr()),
                _ => format!("route add default via {}\n", router.address(family)),
            };
        }
        host.ip(&commands)?;
    }
    Ok(())
}

fn behind_router(family: Family) -> ipnet::IpNet {
    on_subnet(family, 1, 1)
}
