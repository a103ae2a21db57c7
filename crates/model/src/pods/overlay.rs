use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use marline_api::condition::Verdict;
use marline_api::names::VXLAN_PORT;

use crate::Name;
use crate::net::{Family, Interface, Mac};
use crate::node::Node;

/// The VXLAN network identifier: "ML" in ASCII, clear of flannel's 1 and Calico's 4096.
const VNI: u32 = 0x4d4c;

/// One end of the tunnel. The first address of each pod range is that end's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub address: IpAddr,
    pub port: u16,
    pub vni: u32,
    pub mac: Mac,
    pub ranges: Vec<IpNet>,
}

impl Peer {
    /// Everything follows from the Node, so nodes have nothing to publish to each other.
    fn of(name: &str, node: &Node, underlay: Family) -> Option<Self> {
        let (address, mac) = (node.address(underlay)?, Mac::derived(name));
        Some(Self { address, port: VXLAN_PORT, vni: VNI, mac, ranges: node.pod_ranges.clone() })
    }
}

/// How one node reaches the pods of all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overlay {
    pub local: Peer,
    /// Whether the node's address is on one of its interfaces, which it is not behind 1:1 NAT.
    pub address_is_local: bool,
    /// The MTU of the tunnel and of pods.
    pub mtu: u32,
    pub peers: Vec<Peer>,
    /// The nodes whose pods cannot be reached, and why.
    pub problems: Vec<String>,
}

impl Overlay {
    /// The tunnel runs over IPv4 if the node has such an address, and carries both families.
    pub fn plan(name: &str, nodes: &BTreeMap<Name, Node>, interfaces: &[Interface]) -> Result<Self, Verdict> {
        if !nodes.contains_key(name) {
            return Err(Verdict::bad(
                "NodeDeleted",
                format!("Node {name} was deleted. Restart its kubelet to register it again"),
            ));
        }
        let Some(node) = nodes.get(name).filter(|node| !node.pod_ranges.is_empty()) else {
            return Err(Verdict::bad(
                "NoPodCIDR",
                format!(
                    "Node {name} has no podCIDR, so its pods cannot get addresses. Run kube-controller-manager with \
                     --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr), or set the Node's \
                     spec.podCIDRs"
                ),
            ));
        };
        let Some(local) = Family::BOTH.into_iter().find_map(|family| Peer::of(name, node, family)) else {
            let message = format!("Node {name} has no InternalIP or ExternalIP. Start its kubelet with --node-ip");
            return Err(Verdict::bad("NoNodeAddress", message));
        };
        let underlay = Family::of(local.address);
        let uplink = interfaces.iter().find(|interface| interface.has(local.address));
        // The outer IP header, UDP, VXLAN and the inner Ethernet header.
        let overhead = if underlay == Family::V4 { 20 } else { 40 } + 8 + 8 + 14;
        // An address on the loopback interface says nothing about the links that packets take.
        let smallest = interfaces.iter().filter(|it| it.mac.is_some()).map(|it| it.mtu).min().unwrap_or(1500);
        let link_mtu = uplink.map(|uplink| uplink.mtu).filter(|mtu| *mtu < 65536).unwrap_or(smallest);
        let mut mtu = link_mtu.saturating_sub(overhead);
        if local.ranges.iter().any(|range| range.addr().is_ipv6()) {
            // RFC 8200, section 5. Outer packets are fragmented if they must be.
            mtu = mtu.max(1280);
        }

        let mut owners: BTreeMap<IpNet, &str> = local.ranges.iter().map(|range| (*range, name)).collect();
        let (mut peers, mut problems) = (Vec::new(), Vec::new());
        for (other, node) in nodes.iter().filter(|(other, node)| &***other != name && !node.pod_ranges.is_empty()) {
            let clash = node.pod_ranges.iter().find_map(|range| Some((range, overlapping(&owners, range)?)));
            if let Some((range, owner)) = clash {
                problems.push(format!("the podCIDR {range} of Node {other} overlaps that of Node {owner}"));
            } else if let Some(peer) = Peer::of(other, node, underlay) {
                owners.extend(peer.ranges.iter().map(|range| (*range, &**other)));
                peers.push(peer);
            } else {
                problems.push(format!("Node {other} has no {underlay} address for the tunnel"));
            }
        }
        Ok(Self { local, address_is_local: uplink.is_some(), mtu, peers, problems })
    }

    /// The pod ranges of all nodes, merged where they touch.
    pub fn cluster_ranges(&self) -> Vec<IpNet> {
        let ends = self.peers.iter().chain([&self.local]);
        IpNet::aggregate(&ends.flat_map(|peer| peer.ranges.iter().copied()).collect())
    }
}

/// The owner of a range that overlaps `range`. The ranges of `owners` are disjoint, so only the two beside it
/// can.
fn overlapping<'a>(owners: &BTreeMap<IpNet, &'a str>, range: &IpNet) -> Option<&'a str> {
    let beside = owners.range(..range).next_back().into_iter().chain(owners.range(range..).next());
    beside.filter(|(other, _)| other.contains(range) || range.contains(*other)).map(|(_, owner)| *owner).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(rows: &[(&str, &str, &str)]) -> BTreeMap<Name, Node> {
        let node = |addresses: &str, ranges: &str| Node {
            addresses: addresses.split_whitespace().map(|it| it.parse().unwrap()).collect(),
            pod_ranges: ranges.split_whitespace().map(|it| it.parse().unwrap()).collect(),
            ..Node::default()
        };
        rows.iter().map(|(name, addresses, ranges)| ((*name).into(), node(addresses, ranges))).collect()
    }

    fn interface(address: &str, mtu: u32) -> Interface {
        let (addresses, mac) = (vec![address.parse().unwrap()], Some(Mac::derived("eth")));
        Interface { index: 2, name: "eth0".into(), mtu, mac, running: true, addresses }
    }

    #[test]
    fn the_mtu_follows_the_interface_with_the_node_address() {
        let interfaces =
            [interface("203.0.113.1/24", 9000), interface("192.0.2.1/24", 1450), interface("fd::1/64", 1500)];
        for (addresses, mtu) in
            [("192.0.2.1", 1400), ("fd::1", 1430), ("fd::1 203.0.113.1", 8950), ("198.51.100.1", 1400)]
        {
            let overlay = Overlay::plan("a", &nodes(&[("a", addresses, "10.0.0.0/24")]), &interfaces).unwrap();
            assert_eq!(overlay.mtu, mtu, "{addresses}");
        }
    }

    #[test]
    fn a_node_without_a_range_or_an_address_is_told_so() {
        let reason =
            |addresses, ranges| Overlay::plan("a", &nodes(&[("a", addresses, ranges)]), &[]).unwrap_err().reason;
        assert_eq!(reason("192.0.2.1", ""), "NoPodCIDR");
        assert_eq!(reason("", "10.0.0.0/24"), "NoNodeAddress");
    }

    #[test]
    fn a_bad_peer_is_reported_and_the_others_are_reached() {
        let nodes = nodes(&[
            ("a", "192.0.2.1", "10.0.0.0/24"),
            ("b", "192.0.2.2", "10.0.0.0/16"),
            ("c", "fd::3", "10.0.2.0/24"),
            ("d", "192.0.2.4", "10.0.1.0/24"),
            ("e", "192.0.2.5", "10.0.1.128/25"),
            ("f", "192.0.2.6", ""),
        ]);
        let overlay = Overlay::plan("a", &nodes, &[]).unwrap();
        assert_eq!(crate::listed(overlay.cluster_ranges()), "10.0.0.0/23");
        assert_eq!(
            overlay.problems,
            [
                "the podCIDR 10.0.0.0/16 of Node b overlaps that of Node a",
                "Node c has no IPv4 address for the tunnel",
                "the podCIDR 10.0.1.128/25 of Node e overlaps that of Node d",
            ]
        );
    }
}
