//! A lab's hosts and addresses, which are the same in every lab. They come from the ranges for benchmarks
//! (RFC 2544) and documentation (RFC 3849).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use marline_model::net::Family;

pub const MAX_NODES: u8 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The switch.
    Lan,
    Router,
    /// A machine behind the router.
    Client,
    /// A machine on the LAN that is not in the cluster.
    Neighbour,
    /// The control plane. It is no node, so any node can fail without it.
    Control,
    /// Numbered from 1.
    Node(u8),
}

impl Role {
    pub(crate) fn all(nodes: u8) -> impl Iterator<Item = Self> {
        [Self::Lan, Self::Router, Self::Client, Self::Neighbour, Self::Control]
            .into_iter()
            .chain((1..=nodes).map(Self::Node))
    }

    /// Its address, with the length of its subnet. The switch's is the LAN itself.
    pub fn address(self, family: Family) -> IpNet {
        match self {
            Self::Lan => on_subnet(family, 0, 0),
            Self::Router => on_subnet(family, 0, 1),
            Self::Control => on_subnet(family, 0, 2),
            Self::Neighbour => on_subnet(family, 0, 3),
            Self::Node(number) => on_subnet(family, 0, 10 + number),
            Self::Client => on_subnet(family, 1, 2),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lan => f.write_str("lan"),
            Self::Router => f.write_str("router"),
            Self::Client => f.write_str("client"),
            Self::Neighbour => f.write_str("neighbour"),
            Self::Control => f.write_str("control"),
            Self::Node(number) => write!(f, "node{number}"),
        }
    }
}

/// Subnet 0 is the LAN, and 1 is behind the router. An IPv6 address ends in the same digits as the IPv4 one, up to
/// 99; from `::a0` on, they stay clear of the pool in the examples, `2001:db8::100/120`.
pub(crate) fn on_subnet(family: Family, subnet: u8, host: u8) -> IpNet {
    let digits = u16::from(host / 10) << 4 | u16::from(host % 10);
    match family {
        Family::V4 => IpNet::new_assert(Ipv4Addr::new(198, 18 + subnet, 0, host).into(), 24),
        Family::V6 => IpNet::new_assert(Ipv6Addr::new(0x2001, 0xdb8, subnet.into(), 0, 0, 0, 0, digits).into(), 64),
    }
}

pub fn pod_range(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert(IpAddr::from([10, 244, 0, 0]), 16),
        Family::V6 => IpNet::new_assert(IpAddr::from([0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0]), 56),
    }
}

pub fn service_range(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert(IpAddr::from([10, 96, 0, 0]), 16),
        Family::V6 => IpNet::new_assert(IpAddr::from([0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0]), 112),
    }
}
