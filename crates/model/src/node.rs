//! What Marline needs to know of a Node.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;

use crate::net::Family;
use crate::parts::Part;

/// The label that keeps load balancers away from a node, whatever its value.
pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub uid: String,
    /// The InternalIP addresses, then the ExternalIP ones.
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub zone: Option<String>,
    /// Whether it has [`EXCLUDE_LABEL`].
    pub excluded: bool,
    /// Whether it is being deleted, by hand or by the cluster autoscaler.
    pub leaving: bool,
    /// The values of the labels that switch parts on this node.
    pub switches: Vec<(Part, String)>,
}

impl Node {
    /// The first address of each family.
    pub fn primary_addresses(&self) -> impl Iterator<Item = IpAddr> {
        Family::BOTH.into_iter().filter_map(|family| self.address(family))
    }

    pub fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|address| family.has(*address))
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let labels = node.metadata.labels.unwrap_or_default();
        let listed = node.status.and_then(|status| status.addresses).unwrap_or_default();
        let of_type = |kind: &'static str| {
            listed.iter().filter(move |entry| entry.type_ == kind).filter_map(|entry| entry.address.parse().ok())
        };
        let spec = node.spec.unwrap_or_default();
        let ranges = spec.pod_cidrs.or(spec.pod_cidr.map(|range| vec![range]));
        Self {
            uid: node.metadata.uid.unwrap_or_default(),
            addresses: of_type("InternalIP").chain(of_type("ExternalIP")).collect(),
            pod_ranges: crate::parsed(&ranges).map(|range: IpNet| range.trunc()).collect(),
            zone: labels.get("topology.kubernetes.io/zone").cloned(),
            leaving: node.metadata.deletion_timestamp.is_some()
                || spec.taints.iter().flatten().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler"),
            excluded: labels.contains_key(EXCLUDE_LABEL),
            switches: Part::ALL
                .into_iter()
                .filter_map(|part| Some((part, labels.get(part.label())?.clone())))
                .collect(),
        }
    }
}
