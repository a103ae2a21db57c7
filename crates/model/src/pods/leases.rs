use std::collections::{BTreeMap, HashSet, VecDeque};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::{Family, number};

/// How many freed addresses are remembered in order. Larger ranges rest an address for at least this many
/// other pods.
const REMEMBERED: usize = 1024;

/// The addresses of one attachment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub addresses: Vec<IpAddr>,
    /// The pod, as `namespace/name`, if the runtime named it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The path of the pod's network namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub netns: Option<String>,
    /// The interface's name in the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
}

/// A node's pod addresses, by the name of the attachment's link. No address is in two leases, and a freed
/// address is reused last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leases {
    leases: BTreeMap<String, Lease>,
    /// The oldest first.
    freed: VecDeque<IpAddr>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("every address of this node's pod range {0} is in use; remove pods or give the Node a larger podCIDR")]
pub struct Exhausted(pub IpNet);

impl Leases {
    pub fn get(&self, link: &str) -> Option<&Lease> {
        self.leases.get(link)
    }

    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.leases.keys().map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// One free address of each range. They stay free until [`Self::insert`] takes them.
    pub fn choose(&self, ranges: &[IpNet]) -> Result<Vec<IpAddr>, Exhausted> {
        let used: HashSet<_> = self.leases.values().flat_map(|lease| &lease.addresses).collect();
        let resting: HashSet<_> = self.freed.iter().collect();
        let choose = |range: &IpNet| {
            let family = Family::of(range.addr());
            // The first address is the node's end of the tunnel; IPv4's last looks like a broadcast.
            let last = number(range.broadcast()).saturating_sub((family == Family::V4).into());
            let usable = number(range.network()).saturating_add(1)..=last;
            let rested = self.freed.iter().copied().filter(|it| family.has(*it) && usable.contains(&number(*it)));
            let fresh = usable.clone().map(|it| family.address(it)).filter(|it| !resting.contains(it));
            fresh.chain(rested).find(|it| !used.contains(it)).ok_or(Exhausted(*range))
        };
        ranges.iter().map(choose).collect()
    }

    /// Records addresses that [`Self::choose`] offered, or that a running pod was found with.
    pub fn insert(&mut self, link: String, lease: Lease) {
        self.release(&link);
        self.freed.retain(|address| !lease.addresses.contains(address));
        self.leases.insert(link, lease);
    }

    /// Frees a link's addresses. A repeated call does nothing.
    pub fn release(&mut self, link: &str) -> Option<Lease> {
        let lease = self.leases.remove(link)?;
        self.freed.extend(&lease.addresses);
        self.freed.drain(..self.freed.len().saturating_sub(REMEMBERED));
        Some(lease)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn take(leases: &mut Leases, link: &str, ranges: &[IpNet]) -> Result<Vec<IpAddr>, Exhausted> {
        let addresses = leases.choose(ranges)?;
        leases.insert(link.to_owned(), Lease { addresses: addresses.clone(), ..Lease::default() });
        Ok(addresses)
    }

    #[test]
    fn a_pod_gets_one_address_of_each_family_or_none() {
        let ranges = ["fd00::/64".parse().unwrap(), "10.0.0.0/30".parse().unwrap()];
        let mut leases = Leases::default();
        assert_eq!(crate::listed(take(&mut leases, "a", &ranges).unwrap()), "fd00::1, 10.0.0.1");
        assert_eq!(crate::listed(take(&mut leases, "b", &ranges).unwrap()), "fd00::2, 10.0.0.2");
        assert_eq!(take(&mut leases, "c", &ranges), Err(Exhausted(ranges[1])));
        assert_eq!(leases.links().count(), 2);
    }

    #[test]
    fn ranges_too_small_for_a_pod_are_exhausted() {
        for range in ["10.0.0.0/32", "10.0.0.0/31", "0.0.0.0/32", "fd00::/128"] {
            let range = range.parse().unwrap();
            assert_eq!(Leases::default().choose(&[range]), Err(Exhausted(range)));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn addresses_are_given_out_like_a_queue(steps in prop::collection::vec(0..20u8, 0..200)) {
            let range: IpNet = "10.0.0.0/28".parse().unwrap();
            let mut queue: VecDeque<IpAddr> = range.hosts().collect();
            let mut leases = Leases::default();
            for link in steps.iter().map(u8::to_string) {
                match leases.release(&link) {
                    Some(lease) => queue.extend(lease.addresses),
                    None => {
                        let taken = take(&mut leases, &link, &[range]).ok();
                        prop_assert_eq!(taken, queue.pop_front().map(|address| vec![address]));
                    }
                }
                leases = serde_json::from_str(&serde_json::to_string(&leases).unwrap()).unwrap();
            }
        }
    }
}
