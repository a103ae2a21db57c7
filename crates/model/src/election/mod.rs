//! The election: which node holds an address.
//!
//! Each node decides for itself, from a [`Plan`] that all nodes share and from what its peers have told it. It
//! takes an address that no live peer claims if it is first in line, and gives one up to a stronger claim.
//! `docs/architecture.md` has the rules and their reasons.

mod elect;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use elect::{Election, Outcome};

use crate::Name;
use crate::net::{Interface, Mac};

/// How many links a node tells its peers of, and how many addresses of each.
const MAX_LINKS: usize = 32;

/// What there is to decide.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The nodes that take part, with their primary addresses.
    pub nodes: BTreeMap<Name, Vec<IpAddr>>,
    pub addresses: BTreeMap<IpAddr, Candidates>,
}

/// Which nodes may hold an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidates {
    /// If present, no others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<BTreeSet<Name>>,
}

/// The addresses that a node holds, each with its term: a number that rises with every change of holder.
pub type Claims = BTreeMap<IpAddr, u64>;

/// What a node says about itself. It travels as JSON, so that versions can add fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The links that it can announce on.
    pub links: Vec<Link>,
    pub claims: Claims,
    /// Whether its kernel has the Services' rules.
    pub serving: bool,
    /// Whether its agent is stopping and expects to be back.
    pub restarting: bool,
}

/// Each peer's record, by name.
pub type Records = BTreeMap<Name, Arc<Record>>;

/// An Ethernet interface with carrier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub name: String,
    pub mac: Mac,
    pub addresses: Vec<IpNet>,
    /// Whether it has one of the Node's addresses.
    pub primary: bool,
}

impl Link {
    /// The links among the interfaces of a node with these primary addresses.
    pub fn all(interfaces: &[Interface], node_addresses: &[IpAddr]) -> Vec<Self> {
        let is_primary = |interface: &Interface| node_addresses.iter().any(|address| interface.has(*address));
        // The node's address may be on the loopback interface, or on none behind 1:1 NAT.
        let elsewhere = !interfaces.iter().any(|interface| interface.mac.is_some() && is_primary(interface));
        let usable = interfaces.iter().filter(|interface| interface.running && !interface.addresses.is_empty());
        let link = |interface: &Interface| {
            Some(Self {
                name: interface.name.clone(),
                mac: interface.mac?,
                addresses: interface.addresses.iter().take(MAX_LINKS).copied().collect(),
                primary: elsewhere || is_primary(interface),
            })
        };
        usable.filter_map(link).take(MAX_LINKS).collect()
    }

    pub fn is_on_subnet_of(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
    }
}

/// How well a node can serve an address. Only the fittest live nodes may hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Fitness {
    on_subnet: bool,
    serving: bool,
}

impl Record {
    /// The links to announce `address` on: those in its subnet or, with none, the primary ones, where a router
    /// may ask for addresses outside the subnet.
    pub fn links_for(&self, address: IpAddr) -> impl Iterator<Item = &Link> {
        let on_subnet = self.links.iter().any(|link| link.is_on_subnet_of(address));
        self.links.iter().filter(move |link| if on_subnet { link.is_on_subnet_of(address) } else { link.primary })
    }

    fn fitness(&self, address: IpAddr) -> Option<Fitness> {
        let link = self.links_for(address).next()?;
        Some(Fitness { on_subnet: link.is_on_subnet_of(address), serving: self.serving })
    }
}

/// Whether a peer answers. One that has not been asked lately counts as alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Alive,
    Suspect,
    Dead,
}

/// What a node knows of itself or of a peer.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub name: Name,
    pub health: Health,
    /// The fewest nodes, itself included, that it could reach lately; 0 while it is finding out.
    pub reach: u32,
    /// The last record that arrived whole.
    pub record: Option<Arc<Record>>,
    /// Whether that is the record that its last heartbeat named.
    pub current: bool,
}

/// Lower is better. This is MetalLB's order, so moving from it leaves addresses where they are.
pub fn rank(node: &str, address: IpAddr) -> [u8; 32] {
    crate::sha256(format!("{node}#{address}").as_bytes())
}
