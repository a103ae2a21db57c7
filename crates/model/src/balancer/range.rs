use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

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
    pub(super) first: IpAddr,
    pub(super) last: IpAddr,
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

    /// How many of its addresses are [`is_buggy`].
    pub(super) fn buggy(&self) -> u128 {
        let below = |end: u128| end.div_ceil(256) + end / 256;
        if self.first.is_ipv4() { below(number(self.last) + 1) - below(number(self.first)) } else { 0 }
    }

    /// The fewest CIDRs that make up the range.
    pub fn subnets(&self) -> impl Iterator<Item = IpNet> + use<> {
        let subnets: Option<IpSubnets> = match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => Some(Ipv4Subnets::new(first, last, 0).into()),
            (IpAddr::V6(first), IpAddr::V6(last)) => Some(Ipv6Subnets::new(first, last, 0).into()),
            _ => None,
        };
        subnets.into_iter().flatten()
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

/// Whether some home routers would take the address for that of a subnet, or for a broadcast.
pub(super) fn is_buggy(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if matches!(address.octets(), [.., 0 | 255]))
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn buggy_addresses_are_counted_without_a_walk(first in 0..600u128, size in 0..600u128) {
            let at = |offset| Family::V4.address((10 << 24) + offset);
            let walked = (first..=first + size).filter(|it| is_buggy(at(*it))).count();
            prop_assert_eq!(Range { first: at(first), last: at(first + size) }.buggy(), walked as u128);
        }

        #[test]
        fn any_text_is_refused_or_reads_back(text in "[0-9a-f:./ -]{0,24}|([0-9]{1,3}\\.){3}[0-9]{1,2}(/[0-9]{1,2})?|\\PC*") {
            if let Ok(range) = text.parse::<Range>() {
                prop_assert!(range.size() > 0);
                prop_assert_eq!(range.to_string().parse(), Ok(range));
            }
        }
    }
}
