//! What Marline needs to know of a Node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;

use crate::Name;
use crate::labels::Labels;
use crate::net::Family;

pub type Nodes = BTreeMap<Name, Node>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub uid: String,
    /// The InternalIP addresses, then the ExternalIP ones.
    pub addresses: Vec<IpAddr>,
    /// How many of them are ExternalIPs.
    pub external: usize,
    pub pod_ranges: Vec<IpNet>,
    pub labels: Labels,
    pub provider_id: Option<String>,
    pub ready: bool,
    pub cordoned: bool,
    pub network_unavailable: bool,
    /// Whether it is being deleted, by hand or by the cluster autoscaler.
    pub leaving: bool,
}

impl Node {
    /// The first address of each family.
    pub fn primary_addresses(&self) -> impl Iterator<Item = IpAddr> {
        Family::BOTH.into_iter().filter_map(|family| self.address(family))
    }

    pub fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| family.has(*address))
    }

    pub fn internal_and_external(&self) -> (&[IpAddr], &[IpAddr]) {
        self.addresses.split_at(self.addresses.len().saturating_sub(self.external))
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get("topology.kubernetes.io/zone")
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let of_type = |kind: &'static str| {
            let listed = status.addresses.iter().flatten().filter(move |entry| entry.type_ == kind);
            listed.filter_map(|entry| entry.address.parse().ok())
        };
        let is = |kind: &str| status.conditions.iter().flatten().any(|it| it.type_ == kind && it.status == "True");
        let ranges = spec.pod_cidrs.or(spec.pod_cidr.map(|range| vec![range]));
        Self {
            uid: node.metadata.uid.unwrap_or_default(),
            addresses: of_type("InternalIP").chain(of_type("ExternalIP")).collect(),
            external: of_type("ExternalIP").count(),
            pod_ranges: crate::parsed(&ranges).map(|range: IpNet| range.trunc()).collect(),
            labels: Labels::of(&node.metadata.labels),
            provider_id: spec.provider_id,
            ready: is("Ready"),
            cordoned: spec.unschedulable == Some(true),
            network_unavailable: is("NetworkUnavailable"),
            leaving: node.metadata.deletion_timestamp.is_some()
                || spec.taints.iter().flatten().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler"),
        }
    }
}
