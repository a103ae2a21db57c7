//! The election: which node holds an address.
//!
//! Each node decides for itself, from a [`Plan`] that all nodes share and from what its peers have told it. It
//! takes an address that no live peer claims if it is first in line, and gives one up to a stronger claim.
//! `docs/architecture.md` has the rules and their reasons.

mod elect;
mod plan;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use elect::{Election, Outcome};
pub use plan::{Candidates, Plan, Scope};

use crate::Name;
use crate::net::{Interface, Mac};

/// How many links a node tells its peers of, and how many addresses of each.
const MAX_LINKS: usize = 32;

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
    /// The links among a node's interfaces: those with an address, and those that the plan names. The primary ones
    /// come first.
    pub fn all(interfaces: &[Interface], plan: &Plan, node: &str) -> Vec<Self> {
        let Some(node_addresses) = plan.nodes.get(node) else { return Vec::new() };
        let is_primary = |interface: &Interface| node_addresses.iter().any(|address| interface.has(*address));
        let is_named = |name: &String| plan.scopes.iter().any(|scope| scope.interfaces.contains(name));
        // The node's address may be on the loopback interface, or on none behind 1:1 NAT.
        let elsewhere = !interfaces.iter().any(|interface| interface.mac.is_some() && is_primary(interface));
        let usable = interfaces.iter().filter(|it| it.running && (!it.addresses.is_empty() || is_named(&it.name)));
        let link = |interface: &Interface| {
            Some(Self {
                name: interface.name.clone(),
                mac: interface.mac?,
                addresses: interface.addresses.iter().take(MAX_LINKS).copied().collect(),
                primary: (elsewhere && !interface.addresses.is_empty()) || is_primary(interface),
            })
        };
        let mut links: Vec<_> = usable.filter_map(link).collect();
        links.sort_by_key(|link| (!link.primary, !is_named(&link.name)));
        links.truncate(MAX_LINKS);
        links
    }

    pub fn is_on_subnet_of(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.contains(&address))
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
    /// How well it was connected lately, at worst: two for each node that it reached, itself included, and one if a
    /// machine outside the cluster answered it. It is 0 while the node is finding out.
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
