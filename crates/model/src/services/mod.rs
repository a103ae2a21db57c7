//! Services: which addresses a node translates, and to which endpoints.

mod choose;
mod index;
mod service;
mod slice;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

pub use index::{Changes, Index};
pub use service::{Balancer, Port, Service};
pub use slice::{Endpoint, Hints, Slice};

use crate::Name;
use crate::net::{Family, Protocol};

/// The node that the decisions are made for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub node: Name,
    pub zone: Option<String>,
    /// The node's primary addresses.
    pub addresses: Vec<IpAddr>,
    /// The addresses on which NodePorts answer.
    pub node_port_addresses: Vec<IpAddr>,
}

/// What a client connects to. A NodePort is one frontend for each address that it answers on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frontend {
    pub address: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl Frontend {
    pub fn family(&self) -> Family {
        Family::of(self.address)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", SocketAddr::new(self.address, self.port), self.protocol.name())
    }
}

/// How a Service comes to have a frontend. Where several want the same one, the earlier kind gets it, so an
/// externalIP cannot take another Service's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

/// What happens to new connections to a frontend. All lists are sorted and free of repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forwarding {
    pub kind: Kind,
    /// Where they go.
    pub backends: Vec<SocketAddr>,
    /// Under `externalTrafficPolicy: Local`, where those from outside the node go instead.
    pub outside: Option<Vec<SocketAddr>>,
    /// Whether a client with no backend here could have found one on another node. Its packets are then dropped
    /// and not refused, so that it tries again.
    pub elsewhere: bool,
    /// The backends that may be pods of this node, and so may be chosen for their own connections.
    pub hairpin: Vec<IpAddr>,
    /// The only clients allowed, unless empty.
    pub sources: Vec<IpNet>,
    pub affinity: Option<Affinity>,
}

/// `sessionAffinity: ClientIP`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affinity {
    /// The same for all frontends of one Service port.
    pub port: u64,
    pub seconds: u32,
}

/// Which clients a node counts as pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// Where a family has none, no client counts as a pod, and none is masqueraded on its way to a ClusterIP.
    pub pods: Vec<IpNet>,
}
