//! Which nodes serve a Service on their own addresses. The rules for labels are those of k3s ServiceLB.

use std::net::IpAddr;

use marline_api::ClusterNetworkSpec;

use super::{Pool, Source};
use crate::Name;
use crate::labels::Labels;
use crate::net::Interface;
use crate::node::{Node, Nodes};
use crate::parts::Part;
use crate::services::Balancer;

/// Once any node has this label, only those serve where it is `true`.
pub(super) const ENABLE_LABEL: &str = "svccontroller.k3s.cattle.io/enablelb";
/// While [`ENABLE_LABEL`] is in use, a Service with this label is served only by nodes with the same value.
pub(super) const GROUP_LABEL: &str = "svccontroller.k3s.cattle.io/lbpool";
/// kube-proxy in IPVS mode puts every Service's addresses on this interface.
const IPVS_INTERFACE: &str = "kube-ipvs0";

/// The Services that one node serves on its own addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosting {
    pools: Vec<Name>,
    /// The node's group, if groups count.
    group: Option<String>,
    /// All the node's addresses: behind 1:1 NAT, packets do not come to the one in a Service's status.
    addresses: Vec<IpAddr>,
    /// Those that its Node lists.
    listed: Vec<IpAddr>,
}

pub(super) fn labels_count(nodes: &Nodes) -> bool {
    nodes.values().any(|node| node.labels.get(ENABLE_LABEL).is_some())
}

impl Hosting {
    pub(super) fn of<'a>(
        settings: &ClusterNetworkSpec,
        pools: impl Iterator<Item = (&'a Name, &'a Pool)>,
        node: &Node,
        labels_count: bool,
    ) -> Self {
        let enabled = (!labels_count || node.labels.get(ENABLE_LABEL) == Some("true"))
            && Part::LoadBalancer.off(settings, Some(node), None).is_none();
        let selects = |pool: &Pool| matches!(&pool.source, Source::Nodes(nodes) if nodes.matches(&node.labels));
        Self {
            pools: pools.filter(|(_, pool)| enabled && selects(pool)).map(|(name, _)| name.clone()).collect(),
            group: labels_count.then(|| node.labels.get(GROUP_LABEL).unwrap_or_default().to_owned()),
            ..Self::default()
        }
    }

    /// For the node that has these interfaces.
    pub fn here<'a>(
        settings: &ClusterNetworkSpec,
        pools: impl Iterator<Item = (&'a Name, &'a Pool)>,
        (node, nodes): (&Node, &Nodes),
        interfaces: &[Interface],
    ) -> Self {
        let hosting = Self::of(settings, pools, node, labels_count(nodes));
        if hosting.pools.is_empty() {
            return Self::default();
        }
        let own = interfaces.iter().filter(|it| it.name != IPVS_INTERFACE).flat_map(|it| &it.addresses);
        Self { addresses: own.map(|address| address.addr()).collect(), listed: node.addresses.clone(), ..hosting }
    }

    pub(super) fn takes(&self, pool: &str, service: &Labels) -> bool {
        let wanted = service.get(GROUP_LABEL).filter(|group| !group.is_empty());
        self.pools.iter().any(|own| **own == *pool)
            && self.group.as_deref().zip(wanted).is_none_or(|(own, wanted)| own == wanted)
    }

    /// The addresses on which the node serves a Service. One that asks for an address is only for the node that has it.
    pub fn addresses_for(&self, service: &Balancer) -> &[IpAddr] {
        let named = service.requested.iter().chain(&service.addresses).any(|address| self.listed.contains(address));
        let pool = service
            .assignments
            .first()
            .and_then(|it| it.pool.as_deref())
            .filter(|_| named || service.requested.is_empty());
        if pool.is_some_and(|pool| self.takes(pool, &service.labels)) { &self.addresses } else { &[] }
    }
}
