mod from_nodes;
mod from_ranges;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use marline_api::ClusterNetworkSpec;
use marline_api::condition::Verdict;

use self::from_nodes::Berths;
use super::{Assignment, Pool, Pools, Request, Served};
use crate::Name;
use crate::labels::Labels;
use crate::net::Family;
use crate::node::Nodes;

/// Gives Services addresses. Its only memory is the Services' status, so it must have observed all of them
/// before it decides for any.
///
/// An address stays taken while a status shows it or a write that may yet succeed carries it. Writes must
/// therefore name the resourceVersion that was observed.
#[derive(Debug, Default)]
pub struct Allocator {
    settings: ClusterNetworkSpec,
    pools: Pools,
    nodes: Arc<Nodes>,
    namespaces: Arc<BTreeMap<Name, Labels>>,
    /// The nodes' own addresses, which no range gives out.
    reserved: BTreeMap<IpAddr, Name>,
    services: HashMap<Name, Entry>,
    users: BTreeMap<IpAddr, BTreeSet<Name>>,
    /// The Services that were last decided to be on the nodes' addresses, with their pools.
    hosted: BTreeMap<Name, Name>,
    /// Which of them has its ports on which nodes, once that is worked out.
    berths: Option<Berths>,
    /// The Services whose decision may have changed, and those that another's change could help.
    stale: BTreeSet<Name>,
    waiting: BTreeSet<Name>,
}

#[derive(Debug)]
struct Entry {
    request: Request,
    /// Every address decided for this version of the Service.
    offered: Vec<IpAddr>,
}

/// What a Service's status should say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub addresses: Vec<IpAddr>,
    /// The annotation that records the pools: one name, or one for each address if they differ.
    pub pools: Option<String>,
    pub verdict: Verdict,
}

impl Decision {
    fn new(assignments: &[Assignment], verdict: Verdict) -> Self {
        let mut pools = assignments.iter().map(|it| it.pool.as_deref()).collect::<Option<Vec<_>>>().unwrap_or_default();
        pools.dedup();
        let pools = (!pools.is_empty()).then(|| pools.join(","));
        Self { addresses: assignments.iter().map(|it| it.address).collect(), pools, verdict }
    }
}

/// How many of a pool's addresses Services have, and how many are free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub assigned: i64,
    /// At most the largest 64-bit integer.
    pub available: i64,
}

impl Allocator {
    pub fn configure(
        &mut self,
        settings: &ClusterNetworkSpec,
        pools: &Pools,
        nodes: &Arc<Nodes>,
        namespaces: &Arc<BTreeMap<Name, Labels>>,
    ) {
        let by_namespace = pools.iter().any(|(_, pool)| pool.audience.depends_on_namespace_labels());
        if (&self.settings, &self.pools, &self.nodes) != (settings, pools, nodes)
            || (by_namespace && self.namespaces != *namespaces)
        {
            (self.settings, self.pools, self.nodes, self.berths) =
                (settings.clone(), pools.clone(), nodes.clone(), None);
            let addresses = nodes.iter().flat_map(|(name, node)| node.addresses.iter().map(|it| (*it, name.clone())));
            self.reserved = addresses.collect();
            self.stale.extend(self.services.keys().cloned());
        }
        self.namespaces = namespaces.clone();
    }

    /// Records a Service's state or, with `None`, its deletion.
    pub fn observe(&mut self, name: &Name, request: Option<Request>) {
        let known = self.services.get(name).map(|entry| &entry.request);
        if known.map(|it| &it.version) == request.as_ref().map(|it| &it.version) {
            return;
        }
        let old = self.services.remove(name);
        let had = old.iter().flat_map(|it| it.request.current.iter().map(|it| &it.address).chain(&it.offered));
        let had: Vec<_> = had.copied().collect();
        for address in &had {
            if self.users.get_mut(address).is_some_and(|users| users.remove(name) && users.is_empty()) {
                self.users.remove(address);
            }
        }
        self.waiting.remove(name);
        self.set_hosted(name, None);
        self.berths = None;
        let shares = old.iter().map(|it| &it.request).chain(&request).any(|it| it.sharing_key.is_some());
        let has: Vec<_> = request.iter().flat_map(|it| &it.current).map(|it| it.address).collect();
        if shares || had.iter().any(|address| !has.contains(address)) {
            self.stale.append(&mut self.waiting);
        }
        for address in has {
            let users = self.users.entry(address).or_default();
            users.insert(name.clone());
            self.stale.extend(users.iter().cloned());
        }
        if let Some(request) = request {
            self.stale.insert(name.clone());
            self.services.insert(name.clone(), Entry { request, offered: Vec::new() });
        }
    }

    /// Has a Service decided again, as when its endpoints have changed.
    pub fn revisit(&mut self, name: &Name) {
        if self.services.contains_key(name) {
            self.stale.insert(name.clone());
        }
    }

    /// The Services to decide for, the oldest first. Deciding can add more.
    pub fn take_stale(&mut self) -> Vec<Name> {
        let stale = std::mem::take(&mut self.stale).into_iter();
        let mut stale: Vec<_> =
            stale.filter_map(|name| Some((self.services.get(&name)?.request.created, name))).collect();
        stale.sort();
        stale.into_iter().map(|(_, name)| name).collect()
    }

    /// `None` if the Service is none of Marline's business: not a LoadBalancer, of another class, or served by
    /// another program. `served` is for IPv4 and for IPv6.
    pub fn decide(&mut self, name: &Name, served: &[Served; 2]) -> Option<Decision> {
        let request = &self.services.get(name)?.request;
        let known = |it: &Assignment| it.pool.is_some() || self.pools.containing(it.address).is_some();
        let foreign = request.served && !request.current.iter().any(known) && self.held(name, request).is_none();
        if !request.is_ours(&self.settings) || foreign {
            self.set_hosted(name, None);
            return None;
        }
        let (pool, from_ranges) = self.route(name, request);
        let wanted = request.families.len();
        self.set_hosted(name, pool);
        let decision = match (self.on_nodes(name, served), from_ranges) {
            (Some(hosted), Some(unmet)) => Decision { verdict: unmet.verdict, ..hosted },
            (hosted, from_ranges) => hosted.or(from_ranges)?,
        };
        if !decision.verdict.ok || decision.addresses.len() < wanted {
            self.waiting.insert(name.clone());
        }
        let entry = self.services.get_mut(name)?;
        for address in &decision.addresses {
            if self.users.entry(*address).or_default().insert(name.clone()) {
                entry.offered.push(*address);
            }
        }
        Some(decision)
    }

    /// The pool of node addresses that a Service is to use, or what it gets from ranges. With both, the latter says
    /// why its wish cannot be met.
    fn route(&self, name: &Name, request: &Request) -> (Option<Name>, Option<Decision>) {
        if let Some(wished) = self.wished_nodes(name, request) {
            return (Some(wished.clone()), None);
        }
        let held = self.held(name, request).cloned();
        if held.is_none() && !self.has_node_addresses(request) {
            let first = self.first_choice(name, request).filter(|(_, pool)| pool.is_on_nodes());
            return first
                .map_or_else(|| (None, Some(self.in_ranges(name, request))), |(pool, _)| (Some(pool.clone()), None));
        }
        let wish =
            request.has_wish().then(|| self.in_ranges(name, &Request { current: Vec::new(), ..request.clone() }));
        match (wish, held) {
            (Some(met), _) if met.verdict.ok => (None, Some(met)),
            (unmet, Some(held)) => (Some(held), unmet),
            (_, None) => {
                let message = "The Service has nodes' addresses, and no pool with nodeAddresses serves it. Create one, \
                               or request another pool or address";
                (None, Some(Decision::new(&request.current, Verdict::bad("PoolDeleted", message))))
            }
        }
    }

    fn set_hosted(&mut self, name: &Name, pool: Option<Name>) {
        if self.hosted.get(name) != pool.as_ref() {
            self.hosted.remove(name);
            self.stale.extend(self.hosted.keys().cloned());
            self.hosted.extend(pool.map(|pool| (name.clone(), pool)));
            self.berths = None;
        }
    }

    fn admits(&self, pool: &Pool, name: &str, request: &Request) -> bool {
        let namespace = name.split_once('/').unwrap_or_default().0;
        pool.problem.is_none() && pool.audience.includes(namespace, self.namespaces.get(namespace), &request.labels)
    }

    pub fn usage(&self, pool: &Pool, family: Family) -> Usage {
        let (mut assigned, mut free) = (0, 0_u128);
        for range in pool.ranges.iter().filter(|range| range.family() == family) {
            let used = self.users.range(range.addresses()).map(|(address, _)| address);
            let reserved =
                self.reserved.range(range.addresses()).map(|(it, _)| it).filter(|it| !self.users.contains_key(it));
            assigned += used.clone().count() as i64;
            let taken = used.chain(reserved).filter(|it| !pool.avoids(**it)).count() as u128;
            free = free.saturating_add(range.size() - taken - if pool.avoid_buggy { range.buggy() } else { 0 });
        }
        Usage { assigned, available: free.try_into().unwrap_or(i64::MAX) }
    }
}
