//! Putting Services on the nodes' own addresses, where each port of a node serves one Service.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use marline_api::condition::Verdict;

use super::{Allocator, Decision};
use crate::Name;
use crate::balancer::hosting::{ENABLE_LABEL, GROUP_LABEL, labels_count};
use crate::balancer::{Hosting, Request, Served};
use crate::net::Family;
use crate::node::Node;

pub(super) type Berths = BTreeMap<Name, Berth>;

/// Where a Service has its ports. It keeps them while a node is not Ready or has no endpoint.
#[derive(Debug, Default)]
pub(super) struct Berth {
    nodes: Vec<Name>,
    /// A Service that has one of its ports on a node that it could otherwise use.
    rival: Option<Name>,
}

impl Allocator {
    fn node_pools(&self, name: &Name, request: &Request) -> impl Iterator<Item = &Name> {
        let mut pools: Vec<_> =
            self.pools.iter().filter(|(_, pool)| pool.is_on_nodes() && self.admits(pool, name, request)).collect();
        pools.sort_by_key(|(_, pool)| (!pool.auto_assign, pool.order()));
        pools.into_iter().map(|(name, _)| name)
    }

    /// An address from a range stays one, even if a Node comes to list it.
    pub(super) fn has_node_addresses(&self, request: &Request) -> bool {
        let from_range = request
            .origin
            .as_deref()
            .and_then(|pool| self.pools.get(pool))
            .is_some_and(|(_, pool)| !pool.is_on_nodes());
        !from_range && request.current.iter().any(|it| self.reserved.contains_key(&it.address))
    }

    /// The pool of node addresses that a Service has, or that adopts the node addresses in its status.
    pub(super) fn held(&self, name: &Name, request: &Request) -> Option<&Name> {
        let origin =
            request.origin.as_deref().and_then(|pool| self.pools.get(pool)).filter(|(_, pool)| pool.is_on_nodes());

        origin
            .map(|(pool, _)| pool)
            .or_else(|| self.has_node_addresses(request).then(|| self.node_pools(name, request).next())?)
    }

    /// The pool of node addresses that a Service asks for, by its name or by addresses.
    pub(super) fn wished_nodes(&self, name: &Name, request: &Request) -> Option<&Name> {
        let only_nodes = request.addresses.iter().all(|address| self.reserved.contains_key(address));
        let named = |pool: &&Name| request.pool.as_deref().is_none_or(|wanted| *wanted == ***pool);
        let pools = || self.held(name, request).into_iter().chain(self.node_pools(name, request)).find(named);
        let met = request.current.iter().any(|it| request.addresses.contains(&it.address))
            && !self.has_node_addresses(request);
        (request.has_wish() && request.problem.is_none() && only_nodes && !met).then(pools)?
    }

    /// Services that have their ports come first, so that none is taken away; then the older.
    fn berths(&self) -> Berths {
        let mut queue = Vec::new();
        for (name, entry) in self.services.iter().filter(|(_, entry)| entry.request.is_ours(&self.settings)) {
            let held = self.held(name, &entry.request);
            let order = (held.is_none(), entry.request.created, name);
            queue.extend(self.hosted.get(name).or(held).map(|pool| (order, pool, &entry.request)));
        }
        queue.sort_by_key(|(order, ..)| *order);
        let mut berths: Berths = queue.iter().map(|((.., name), ..)| ((*name).clone(), Berth::default())).collect();
        let labels_count = labels_count(&self.nodes);
        for (node_name, node) in self.nodes.iter() {
            let (hosting, mut taken) =
                (Hosting::of(&self.settings, self.pools.iter(), node, labels_count), HashMap::new());
            for ((.., name), pool, request) in &queue {
                let asked = request.addresses.iter().any(|address| node.addresses.contains(address))
                    || !request.addresses.iter().any(|address| self.reserved.contains_key(address));
                let Some(berth) = berths.get_mut(*name).filter(|_| asked && hosting.takes(pool, &request.labels))
                else {
                    continue;
                };
                if let Some(rival) = request.ports.iter().find_map(|port| taken.get(port)) {
                    berth.rival.get_or_insert_with(|| Name::clone(rival));
                } else {
                    taken.extend(request.ports.iter().map(|port| (*port, (*name).clone())));
                    berth.nodes.push(node_name.clone());
                }
            }
        }
        berths
    }

    /// `None` if the Service is not on the nodes' addresses.
    pub(super) fn on_nodes(&mut self, name: &Name, served: &[Served; 2]) -> Option<Decision> {
        if self.berths.is_none() && self.hosted.contains_key(name) {
            self.berths = Some(self.berths());
        }
        let (pool, request) = (self.hosted.get(name)?, &self.services.get(name)?.request);
        let berth = self.berths.as_ref()?.get(name)?;
        let conflict = berth.rival.as_ref().and_then(|rival| {
            Some(format!("{} belongs to Service {rival}", request.common_port(&self.services.get(rival)?.request)?))
        });
        let ready = berth.nodes.iter().filter_map(|name| Some((name, self.nodes.get(name).filter(|node| node.ready)?)));
        let answers = |node: &str, family: Family| !request.local || served[family as usize].is_on(node);
        let nodes: Vec<_> =
            ready.clone().filter(|(node, _)| request.families.iter().any(|it| answers(node, *it))).collect();
        let mut addresses = Vec::new();
        for &family in &request.families {
            let of_family =
                listed_addresses(&nodes).filter(|(node, address)| family.has(*address) && answers(node, family));
            let mut of_family: Vec<_> = of_family.map(|(_, address)| address).collect();
            of_family.sort_by_cached_key(IpAddr::to_string);
            of_family.dedup();
            addresses.extend(of_family);
        }
        let verdict = match (conflict, addresses.is_empty()) {
            (None, false) => Verdict::good("Assigned", format!("The nodes' own addresses, from pool {pool}")),
            (Some(conflict), false) => Verdict::good(
                "PartlyAssigned",
                format!("Some nodes' own addresses, from pool {pool}; on others, {conflict}"),
            ),
            (Some(conflict), true) if berth.nodes.is_empty() => Verdict::bad(
                "PortConflict",
                format!("On the nodes of pool {pool}, {conflict}. Use another port or pool"),
            ),
            _ if berth.nodes.is_empty() => {
                let causes = format!("its nodeSelectors, and the labels {ENABLE_LABEL} and {GROUP_LABEL}");
                Verdict::bad("NoNodes", format!("No node serves this Service for pool {pool}; check {causes}"))
            }
            _ if ready.count() == 0 => Verdict::bad("NoNodes", format!("No node of pool {pool} is Ready")),
            _ if nodes.is_empty() => Verdict::bad(
                "NoEndpoints",
                format!("The traffic policy is Local, and no node of pool {pool} has a ready endpoint"),
            ),
            _ => Verdict::bad("NoNodes", format!("No node of pool {pool} has an address of the Service's family")),
        };
        // The record keeps the Service in its pool through a time with no node.
        let recorded = !berth.nodes.is_empty() || request.origin.as_deref() == Some(pool);
        Some(Decision { addresses, pools: recorded.then(|| pool.to_string()), verdict })
    }
}

/// The ExternalIPs if any of the nodes has one, whatever its family, and else the InternalIPs.
fn listed_addresses<'a>(nodes: &'a [(&'a Name, &'a Node)]) -> impl Iterator<Item = (&'a Name, IpAddr)> {
    let any_external = nodes.iter().any(|(_, node)| node.external > 0);
    nodes.iter().flat_map(move |(name, node)| {
        let (internal, external) = node.internal_and_external();
        if any_external { external } else { internal }.iter().map(move |address| (*name, *address))
    })
}
