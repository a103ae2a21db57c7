use std::collections::{BTreeMap, BTreeSet};

use marline_api::ClusterNetworkSpec;

use super::{Assignment, Pools};
use crate::Name;
use crate::election::{Candidates, Plan};
use crate::node::Node;
use crate::parts::Part;

/// What announcing needs to know of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Balanced {
    pub assignments: Vec<Assignment>,
    /// Under `externalTrafficPolicy: Local`, the nodes that have an endpoint.
    pub nodes: Option<BTreeSet<Name>>,
}

/// Which addresses are to be held, and which nodes may hold them.
pub fn plan(
    settings: &ClusterNetworkSpec,
    nodes: &BTreeMap<Name, Node>,
    pools: &Pools,
    services: &BTreeMap<Name, Balanced>,
) -> Plan {
    let takes_part = |node: &Node| !node.excluded && Part::LoadBalancer.off(settings, Some(node), None).is_none();
    let members = nodes.iter().filter(|(_, node)| takes_part(node));
    let mut plan = Plan {
        nodes: members.map(|(name, node)| (name.clone(), node.primary_addresses().collect())).collect(),
        addresses: BTreeMap::new(),
    };
    let node_addresses: BTreeSet<_> = nodes.values().flat_map(|node| &node.addresses).collect();
    for service in services.values() {
        for assignment in &service.assignments {
            let announced = pools.of(assignment).is_some_and(|(_, pool)| pool.layer2);
            // Answering for a node's own address would cut that node off.
            if !announced || node_addresses.contains(&assignment.address) {
                continue;
            }
            let candidates: &mut Candidates = plan.addresses.entry(assignment.address).or_default();
            candidates.only = match (candidates.only.take(), &service.nodes) {
                (Some(so_far), Some(nodes)) => Some(&so_far & nodes),
                (so_far, nodes) => so_far.or_else(|| nodes.clone()),
            };
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::super::pool::tests::pools;
    use super::*;
    use crate::listed;

    #[test]
    fn only_pool_addresses_are_announced_and_only_by_nodes_that_serve_all_their_services() {
        let service = |address: &str, pool: Option<&str>, nodes: Option<&str>| Balanced {
            assignments: vec![Assignment { address: address.parse().unwrap(), pool: pool.map(Into::into) }],
            nodes: nodes.map(|nodes| nodes.split(' ').map(Name::from).collect()),
        };
        let services = [
            service("192.0.2.1", None, Some("a b")),
            service("192.0.2.1", None, None),
            service("192.0.2.1", None, Some("b c")),
            service("192.0.2.7", Some("lan"), None),
            service("198.51.100.1", Some("lan"), None),
            service("198.51.100.2", Some("deleted"), None),
            service("198.51.100.3", None, None),
        ];
        let services = services.into_iter().zip(0..).map(|(it, number)| (format!("{number}").into(), it)).collect();
        let nodes = BTreeMap::from([
            ("a".into(), Node { addresses: vec!["192.0.2.7".parse().unwrap()], ..Node::default() }),
            ("b".into(), Node { excluded: true, ..Node::default() }),
            ("c".into(), Node { switches: vec![(Part::LoadBalancer, "disabled".into())], ..Node::default() }),
        ]);
        let plan = plan(&ClusterNetworkSpec::default(), &nodes, &pools(&[("lan", "192.0.2.0/24")]), &services);
        assert_eq!(listed(plan.nodes.keys()), "a");
        assert_eq!(listed(plan.addresses.keys()), "192.0.2.1, 198.51.100.1");
        assert_eq!(plan.addresses.values().next().unwrap().only, Some(["b".into()].into()));
    }
}
