use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use marline_api::condition::Verdict;
use marline_api::{Announce, LoadBalancerPool};

use super::Assignment;
use crate::Name;
use crate::net::{Family, number};

/// Ranges in which no address can stand for a Service.
const UNUSABLE: [(&str, &str); 8] = [
    ("0.0.0.0/8", "unspecified"),
    ("127.0.0.0/8", "loopback"),
    ("224.0.0.0/4", "multicast"),
    ("255.255.255.255/32", "broadcast"),
    ("::/127", "unspecified or loopback"),
    ("::ffff:0:0/96", "IPv4-mapped"),
    ("fe80::/10", "link-local"),
    ("ff00::/8", "multicast"),
];

/// The addresses from `first` to `last`, both included. They are of one family, and in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    first: IpAddr,
    last: IpAddr,
}

impl Range {
    pub fn addresses(&self) -> std::ops::RangeInclusive<IpAddr> {
        self.first..=self.last
    }

    pub fn family(&self) -> Family {
        Family::of(self.first)
    }

    pub fn size(&self) -> u128 {
        (number(self.last) - number(self.first)).saturating_add(1)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

impl From<IpNet> for Range {
    fn from(net: IpNet) -> Self {
        Self { first: net.network(), last: net.broadcast() }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last { self.first.fmt(f) } else { write!(f, "{}-{}", self.first, self.last) }
    }
}

impl FromStr for Range {
    /// The rest of a sentence that begins with the text.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "is not an address, a range such as 192.0.2.10-192.0.2.20 or a CIDR".to_owned();
        let address = |text: &str| text.trim().parse::<IpAddr>().map_err(|_| malformed());
        let range = if text.contains('/') {
            let net: IpNet = text.trim().parse().map_err(|_| malformed())?;
            if net != net.trunc() {
                // Guessing the whole subnet would hand out other machines' addresses.
                return Err(format!("is not the start of its subnet; write {} or a range", net.trunc()));
            }
            net.into()
        } else {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Self { first: address(first)?, last: address(last)? }
        };
        if !range.family().has(range.last) {
            return Err("mixes IPv4 and IPv6".into());
        }
        if range.first > range.last {
            return Err("ends before it starts".into());
        }
        let unusable = UNUSABLE.iter().find(|(net, _)| net.parse().is_ok_and(|net: IpNet| range.overlaps(&net.into())));
        unusable.map_or(Ok(range), |(_, what)| Err(format!("includes {what} addresses")))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pool {
    /// In seconds since 1970.
    pub created: i64,
    /// Disjoint, in the order written. Empty if there is a problem.
    pub ranges: Vec<Range>,
    pub layer2: bool,
    pub auto_assign: bool,
    /// Why the pool gives out no addresses.
    pub problem: Option<Verdict>,
}

impl Pool {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.addresses().contains(&address))
    }

    pub fn has_family(&self, family: Family) -> bool {
        self.ranges.iter().any(|range| range.family() == family)
    }

    /// A pool that could not be read at all, as after going back to an older version.
    pub fn unreadable(error: &str) -> Self {
        let problem = Verdict::bad("Unreadable", format!("This version of Marline cannot read the pool: {error}"));
        Self { problem: Some(problem), ..Self::default() }
    }
}

fn ranges(texts: &[String]) -> Result<Vec<Range>, String> {
    let mut ranges: Vec<Range> = Vec::new();
    for (position, text) in texts.iter().enumerate() {
        let range: Range = text.parse().map_err(|why| format!("spec.addresses[{position}] {text:?} {why}"))?;
        if let Some(earlier) = ranges.iter().position(|other| other.overlaps(&range)) {
            return Err(format!("spec.addresses[{position}] {text:?} overlaps spec.addresses[{earlier}]"));
        }
        ranges.push(range);
    }
    if ranges.is_empty() { Err("spec.addresses is empty; add a range or a CIDR".into()) } else { Ok(ranges) }
}

impl From<&LoadBalancerPool> for Pool {
    fn from(pool: &LoadBalancerPool) -> Self {
        let ranges = ranges(&pool.spec.addresses);
        Self {
            created: pool.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            problem: ranges.as_ref().err().map(|message| Verdict::bad("InvalidAddresses", message)),
            ranges: ranges.unwrap_or_default(),
            layer2: pool.spec.announce.is_empty() || pool.spec.announce.contains(&Announce::Layer2),
            auto_assign: pool.spec.auto_assign.unwrap_or(true),
        }
    }
}

/// All pools, of which no two share an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pools(BTreeMap<Name, Pool>);

impl Pools {
    /// Of two pools that overlap, the older works and the newer has a problem.
    pub fn new(pools: impl IntoIterator<Item = (Name, Pool)>) -> Self {
        let mut by_age: Vec<_> = pools.into_iter().collect();
        by_age.sort_by(|(a, first), (b, second)| (first.created, a).cmp(&(second.created, b)));
        let mut taken: BTreeMap<IpAddr, (Range, Name)> = BTreeMap::new();
        for (name, pool) in &mut by_age {
            pool.problem = pool.problem.take().or_else(|| {
                pool.ranges.iter().find_map(|range| {
                    let (_, (other, owner)) = taken.range(..=range.last).next_back()?;
                    let message = format!("{range} overlaps {other} of LoadBalancerPool {owner}; change one of them");
                    other.overlaps(range).then(|| Verdict::bad("Overlapping", message))
                })
            });
            if pool.problem.is_some() {
                pool.ranges.clear();
            }
            taken.extend(pool.ranges.iter().map(|range| (range.first, (*range, name.clone()))));
        }
        Self(by_age.into_iter().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Pool)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<(&Name, &Pool)> {
        self.0.get_key_value(name)
    }

    pub fn containing(&self, address: IpAddr) -> Option<(&Name, &Pool)> {
        self.iter().find(|(_, pool)| pool.contains(address))
    }

    /// The pool that looks after an address: the one that contains it, or else the one that it came from. So
    /// editing a pool, even wrongly, takes no address off the network.
    pub fn of(&self, assignment: &Assignment) -> Option<(&Name, &Pool)> {
        self.containing(assignment.address).or_else(|| self.get(assignment.pool.as_ref()?))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use marline_api::LoadBalancerPoolSpec;
    use proptest::prelude::*;

    use super::*;

    /// Pools from rows of a name and addresses, the oldest first.
    pub fn pools(rows: &[(&str, &str)]) -> Pools {
        Pools::new(rows.iter().zip(0..).map(|((name, addresses), created)| {
            let addresses = addresses.split_whitespace().map(str::to_owned).collect();
            let auto_assign = Some(*name != "manual");
            let spec = LoadBalancerPoolSpec { addresses, auto_assign, ..LoadBalancerPoolSpec::default() };
            (Name::from(*name), Pool { created, ..Pool::from(&LoadBalancerPool::new(name, spec)) })
        }))
    }

    #[test]
    fn ranges_are_read_or_refused_with_the_reason() {
        for (text, expected) in [
            (" 192.0.2.1 - 192.0.2.9 ", Ok("192.0.2.1-192.0.2.9")),
            ("192.0.2.1", Ok("192.0.2.1")),
            ("2001:db8::100/120", Ok("2001:db8::100-2001:db8::1ff")),
            ("192.0.2.9-192.0.2.1", Err("ends before it starts")),
            ("192.0.2.1-2001:db8::1", Err("mixes IPv4 and IPv6")),
            ("192.0.2.200/24", Err("is not the start of its subnet; write 192.0.2.0/24 or a range")),
            ("126.0.0.0-128.0.0.0", Err("includes loopback addresses")),
            ("::/0", Err("includes unspecified or loopback addresses")),
            ("192.0.2.1-9", Err("is not an address, a range such as 192.0.2.10-192.0.2.20 or a CIDR")),
        ] {
            let range = text.parse::<Range>().map(|range| range.to_string());
            assert_eq!(range.as_deref().map_err(String::as_str), expected, "{text}");
        }
    }

    #[test]
    fn a_bad_pool_has_a_problem_and_the_others_work() {
        let pools = pools(&[
            ("old", "192.0.2.0/28"),
            ("new", "198.51.100.1 192.0.2.15-192.0.2.20"),
            ("newest", "198.51.100.1"),
            ("twice", "203.0.113.0/24 203.0.113.7"),
            ("empty", ""),
        ]);
        let problem = |name| pools.get(name).unwrap().1.problem.as_ref().map(|it| it.message.as_str());
        assert_eq!((problem("old"), problem("newest")), (None, None));
        assert_eq!(
            problem("new"),
            Some("192.0.2.15-192.0.2.20 overlaps 192.0.2.0-192.0.2.15 of LoadBalancerPool old; change one of them")
        );
        assert_eq!(problem("twice"), Some("spec.addresses[1] \"203.0.113.7\" overlaps spec.addresses[0]"));
        assert_eq!(problem("empty"), Some("spec.addresses is empty; add a range or a CIDR"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_is_refused_or_reads_back(text in "[0-9a-f:./ -]{0,24}|([0-9]{1,3}\\.){3}[0-9]{1,2}(/[0-9]{1,2})?|\\PC*") {
            if let Ok(range) = text.parse::<Range>() {
                prop_assert!(range.size() > 0);
                prop_assert_eq!(range.to_string().parse(), Ok(range));
            }
        }
    }
}
