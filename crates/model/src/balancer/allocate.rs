use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use marline_api::condition::Verdict;
use marline_api::names::POOL_ANNOTATION;

use super::{Assignment, Pool, Pools, Request};
use crate::net::{Family, number};
use crate::{Name, listed};

/// Gives Services addresses. Its only memory is the Services' status, so it must have observed all of them
/// before it decides for any.
///
/// An address stays taken while a status shows it or a write that may yet succeed carries it. Writes must
/// therefore name the resourceVersion that was observed.
#[derive(Debug, Default)]
pub struct Allocator {
    pools: Pools,
    /// Addresses that are never given out, with the nodes that have them.
    reserved: BTreeMap<IpAddr, Name>,
    services: HashMap<Name, Entry>,
    users: BTreeMap<IpAddr, BTreeSet<Name>>,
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
    pub assignments: Vec<Assignment>,
    pub verdict: Verdict,
}

impl Allocator {
    pub fn set_pools(&mut self, pools: Pools) {
        self.pools = pools;
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    pub fn reserve(&mut self, node_addresses: BTreeMap<IpAddr, Name>) {
        self.reserved = node_addresses;
    }

    /// Records a Service's state or, with `None`, its deletion. Returns whether that freed an address.
    pub fn observe(&mut self, name: &Name, request: Option<Request>) -> bool {
        let known = self.services.get(name).map(|entry| &entry.request);
        if known.map(|it| &it.version) == request.as_ref().map(|it| &it.version) {
            return false;
        }
        let old = self.services.remove(name).into_iter();
        let had: Vec<_> =
            old.flat_map(|it| it.request.current.into_iter().map(|it| it.address).chain(it.offered)).collect();
        for address in &had {
            if self.users.get_mut(address).is_some_and(|users| users.remove(name) && users.is_empty()) {
                self.users.remove(address);
            }
        }
        if let Some(request) = request {
            for assignment in &request.current {
                self.users.entry(assignment.address).or_default().insert(name.clone());
            }
            self.services.insert(name.clone(), Entry { request, offered: Vec::new() });
        }
        had.iter().any(|address| !self.users.contains_key(address))
    }

    /// `None` if the Service is none of Marline's business: not a LoadBalancer, of another class, or served by
    /// another program.
    pub fn decide(&mut self, name: &Name) -> Option<Decision> {
        let request = &self.services.get(name)?.request;
        let known = |it: &Assignment| it.pool.is_some() || self.pools.containing(it.address).is_some();
        if !request.ours || (request.served && !request.current.iter().any(known)) {
            return None;
        }
        let decision = self.choose(name, request);
        let entry = self.services.get_mut(name)?;
        for address in decision.assignments.iter().map(|it| it.address) {
            if self.users.entry(address).or_default().insert(name.clone()) {
                entry.offered.push(address);
            }
        }
        Some(decision)
    }

    /// How many of a pool's addresses Services have, and how many are free.
    pub fn usage(&self, pool: &Pool) -> (usize, u128) {
        pool.ranges.iter().fold((0, 0), |(assigned, free): (usize, u128), range| {
            let used = self.users.range(range.addresses()).count();
            let reserved =
                self.reserved.range(range.addresses()).filter(|(it, _)| !self.users.contains_key(it)).count();
            (assigned + used, free.saturating_add(range.size() - (used + reserved) as u128))
        })
    }

    fn choose(&self, name: &Name, request: &Request) -> Decision {
        let (mut assignments, mut problem) = (Vec::<Assignment>::new(), None);
        for &family in &request.families {
            let current = request.current.iter().find(|it| family.has(it.address)).map(|it| Assignment {
                address: it.address,
                pool: self.pools.of(it).map(|(pool, _)| pool.to_string()).or_else(|| it.pool.clone()),
            });
            let siblings = assignments.iter().chain(&request.current);
            let sibling_pool = siblings.filter_map(|it| it.pool.as_deref()).next();
            match self.choose_one(name, request, family, current.as_ref(), sibling_pool) {
                Ok(assignment) => assignments.push(assignment),
                // A wish that cannot be met costs no address that works.
                Err(verdict) => {
                    let asked = current.is_some() || request.addresses.iter().any(|it| family.has(*it));
                    assignments.extend(current);
                    if problem.is_none() || asked {
                        problem = Some((verdict, request.needs_all || asked));
                    }
                }
            }
        }
        let verdict = match problem {
            Some((verdict, serious)) if serious || assignments.is_empty() => {
                let kept = |it: &Assignment| request.current.iter().any(|own| own.address == it.address);
                if assignments.len() < request.families.len() && !assignments.iter().any(kept) {
                    assignments.clear();
                }
                verdict
            }
            _ => self.describe(&assignments),
        };
        Decision { assignments, verdict }
    }

    fn choose_one(
        &self,
        name: &Name,
        request: &Request,
        family: Family,
        current: Option<&Assignment>,
        sibling_pool: Option<&str>,
    ) -> Result<Assignment, Verdict> {
        if let Some(problem) = &request.problem {
            return Err(Verdict::bad("InvalidRequest", problem));
        }
        let wanted = request.addresses.iter().copied().find(|address| family.has(*address));
        let fits = |it: &&Assignment| {
            wanted.is_none_or(|wanted| wanted == it.address) && (request.pool.is_none() || request.pool == it.pool)
        };
        if let Some(current) = current.filter(fits) {
            return Ok(current.clone());
        }
        let named = request.pool.as_deref().map(|pool| self.named(pool)).transpose()?;
        if let Some(address) = wanted {
            return self.grant(name, address, named.map(|(pool, _)| pool));
        }
        let mut pools: Vec<_> = match named {
            Some(named) => vec![named],
            None => self.pools.iter().filter(|(_, pool)| pool.auto_assign).collect(),
        };
        pools.retain(|(_, pool)| pool.has_family(family));
        // Both addresses of a Service come from one pool where they can.
        pools.sort_by_key(|(name, pool)| {
            (Some(&***name) != sibling_pool, !request.families.iter().all(|it| pool.has_family(*it)))
        });
        let found = pools.iter().find_map(|(pool_name, pool)| {
            Some(Assignment { address: self.first_free(name, pool, family)?, pool: Some(pool_name.to_string()) })
        });
        found.ok_or_else(|| match (named, pools.is_empty()) {
            (Some((pool, _)), true) => {
                Verdict::bad("NoPool", format!("LoadBalancerPool {pool} has no {family} addresses"))
            }
            (None, true) => Verdict::bad("NoPool", self.why_no_pool(family)),
            (_, false) => {
                let names = listed(pools.iter().map(|(name, _)| name).take(8));
                Verdict::bad(
                    "PoolExhausted",
                    format!("LoadBalancerPool {names} has no free {family} address; add some"),
                )
            }
        })
    }

    fn named(&self, name: &str) -> Result<(&Name, &Pool), Verdict> {
        let missing =
            || format!("The annotation {POOL_ANNOTATION} names LoadBalancerPool {name:?}, which does not exist");
        let found = self.pools.get(name).ok_or_else(|| Verdict::bad("PoolNotFound", missing()))?;
        match &found.1.problem {
            Some(problem) => Err(Verdict::bad("PoolNotReady", format!("LoadBalancerPool {name}: {}", problem.message))),
            None => Ok(found),
        }
    }

    fn why_no_pool(&self, family: Family) -> String {
        let mut message = format!("No LoadBalancerPool assigns {family} addresses; create one");
        if let Some((name, _)) = self.pools.iter().find(|(_, pool)| pool.problem.is_some()) {
            message += &format!(", or correct {name}, which is not Ready");
        } else if let Some((name, _)) = self.pools.iter().find(|(_, pool)| pool.has_family(family)) {
            message += &format!(", or annotate the Service with {POOL_ANNOTATION}={name}");
        }
        message
    }

    fn grant(&self, name: &Name, address: IpAddr, from: Option<&Name>) -> Result<Assignment, Verdict> {
        let Some((pool, _)) = self.pools.containing(address).filter(|(pool, _)| from.is_none_or(|from| from == *pool))
        else {
            let place =
                from.map_or("any working LoadBalancerPool".to_owned(), |pool| format!("LoadBalancerPool {pool}"));
            return Err(Verdict::bad("AddressNotInPool", format!("The requested address {address} is not in {place}")));
        };
        match self.user(name, address) {
            Some((kind, user)) => {
                Err(Verdict::bad("AddressTaken", format!("The requested address {address} belongs to {kind} {user}")))
            }
            None => Ok(Assignment { address, pool: Some(pool.to_string()) }),
        }
    }

    /// The kind and name of an object, other than the Service `name`, that has `address`.
    fn user(&self, name: &Name, address: IpAddr) -> Option<(&'static str, &Name)> {
        let service = self.users.get(&address).and_then(|users| users.iter().find(|user| *user != name));
        service.map(|user| ("Service", user)).or_else(|| Some(("Node", self.reserved.get(&address)?)))
    }

    fn first_free(&self, name: &Name, pool: &Pool, family: Family) -> Option<IpAddr> {
        let offered = self.services.get(name).into_iter().flat_map(|entry| entry.offered.iter().copied());
        let ranges = pool.ranges.iter().filter(|range| range.family() == family).map(|range| range.addresses());
        let all = ranges.flat_map(|range| number(*range.start())..=number(*range.end())).map(|it| family.address(it));
        offered.filter(|it| family.has(*it) && pool.contains(*it)).chain(all).find(|it| self.user(name, *it).is_none())
    }

    fn describe(&self, assignments: &[Assignment]) -> Verdict {
        let pool = |it: &Assignment| it.pool.clone().unwrap_or_default();
        let renumber = "To get another address, request one or annotate the Service with another pool";
        for assignment in assignments.iter().filter(|it| it.pool.is_some()) {
            let (address, pool) = (assignment.address, pool(assignment));
            if self.pools.of(assignment).is_none() {
                let message =
                    format!("{address} is kept but not announced: LoadBalancerPool {pool} is gone. {renumber}");
                return Verdict::bad("PoolDeleted", message);
            }
            if self.pools.containing(address).is_none() {
                let message =
                    format!("{address} goes on working, but LoadBalancerPool {pool} no longer has it. {renumber}");
                return Verdict::good("OutsidePool", message);
            }
        }
        let sources = assignments.iter().map(|it| format!("{} from LoadBalancerPool {}", it.address, pool(it)));
        Verdict::good("Assigned", listed(sources))
    }
}

#[cfg(test)]
#[path = "allocate_tests.rs"]
mod tests;
