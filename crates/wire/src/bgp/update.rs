//! UPDATE messages: writing ours, and judging the router's.

use std::net::IpAddr;

use ipnet::IpNet;
use marline_model::bgp::{Attributes, Community};
use marline_model::net::Family;

use super::message::{Kind, Notification, frame};
use super::{AS_TRANS, HEADER, MAX_MESSAGE, UNICAST, afi, family_of};
use crate::reader::Reader;

const OPTIONAL: u8 = 0x80;
const TRANSITIVE: u8 = 0x40;
const EXTENDED_LENGTH: u8 = 0x10;

const ORIGIN: u8 = 1;
const AS_PATH: u8 = 2;
const NEXT_HOP: u8 = 3;
const LOCAL_PREF: u8 = 5;
const COMMUNITIES: u8 = 8;
const MP_REACH: u8 = 14;
const MP_UNREACH: u8 = 15;
const AS4_PATH: u8 = 17;
const LARGE_COMMUNITIES: u8 = 32;
const AS_SEQUENCE: u8 = 2;

/// Room for the two length fields, and for a multiprotocol attribute without its prefixes.
const OVERHEAD: usize = HEADER + 4 + 4 + 5 + 32;

/// What the routes of one family have in common in a session.
pub(super) struct Path {
    pub family: Family,
    /// One address, or for IPv6 a global and a link-local one (RFC 2545).
    pub next_hops: Vec<IpAddr>,
    /// The local ASN, if the router is in another AS.
    pub external: Option<u32>,
    pub four_byte_asn: bool,
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// An attribute; nothing if it has no value and is optional.
fn attribute(flags: u8, kind: u8, value: &[u8]) -> Vec<u8> {
    match u8::try_from(value.len()) {
        Ok(0) if flags & OPTIONAL != 0 => Vec::new(),
        Ok(length) => [&[flags, kind, length][..], value].concat(),
        Err(_) => [&[flags | EXTENDED_LENGTH, kind][..], &(value.len() as u16).to_be_bytes(), value].concat(),
    }
}

fn update(withdrawn: &[u8], attributes: &[u8], announced: &[u8]) -> Vec<u8> {
    let length = |bytes: &[u8]| (bytes.len() as u16).to_be_bytes();
    frame(Kind::Update, &[&length(withdrawn)[..], withdrawn, &length(attributes), attributes, announced].concat())
}

/// The prefixes in their wire form, in runs of at most `room` bytes.
fn runs(prefixes: &[IpNet], room: usize) -> Vec<Vec<u8>> {
    let mut runs: Vec<Vec<u8>> = Vec::new();
    for prefix in prefixes {
        let bytes =
            [&[prefix.prefix_len()][..], &octets(prefix.network())[..prefix.prefix_len().div_ceil(8).into()]].concat();
        match runs.last_mut().filter(|run| run.len() + bytes.len() <= room) {
            Some(run) => run.extend(bytes),
            None => runs.push(bytes),
        }
    }
    runs
}

/// With no prefixes, this is the end of the first routes of a session (RFC 4724, section 2).
fn withdrawal(family: Family, prefixes: &[u8]) -> Vec<u8> {
    match family {
        Family::V4 => update(prefixes, &[], &[]),
        Family::V6 => {
            update(&[], &attribute(OPTIONAL, MP_UNREACH, &[&afi(family)[..], &[UNICAST], prefixes].concat()), &[])
        }
    }
}

impl Path {
    pub fn withdraw(&self, prefixes: &[IpNet]) -> Vec<u8> {
        runs(prefixes, MAX_MESSAGE - OVERHEAD).iter().flat_map(|run| withdrawal(self.family, run)).collect()
    }

    pub fn end_of_routes(&self) -> Vec<u8> {
        withdrawal(self.family, &[])
    }

    pub fn announce(&self, attributes: &Attributes, prefixes: &[IpNet]) -> Vec<u8> {
        let next_hops: Vec<_> = self.next_hops.iter().copied().flat_map(octets).collect();
        let plain = self.next_hops.iter().all(IpAddr::is_ipv4);
        let common = self.attributes(attributes, plain.then_some(&next_hops));
        let message = |run: &Vec<u8>| {
            if plain {
                return update(&[], &common, run);
            }
            // It comes first, so that a router finds it whatever else is wrong (RFC 7606, section 5.1).
            let reach = [&afi(self.family)[..], &[UNICAST, next_hops.len() as u8], &next_hops, &[0], run].concat();
            update(&[], &[attribute(OPTIONAL, MP_REACH, &reach), common.clone()].concat(), &[])
        };
        runs(prefixes, MAX_MESSAGE.saturating_sub(OVERHEAD + common.len())).iter().flat_map(message).collect()
    }

    fn attributes(&self, attributes: &Attributes, next_hop: Option<&Vec<u8>>) -> Vec<u8> {
        let sequence = |asn: &[u8]| [&[AS_SEQUENCE, 1][..], asn].concat();
        let (path, wide_path) = match self.external.map(|asn| (asn, u16::try_from(asn))) {
            None => (Vec::new(), Vec::new()),
            Some((asn, _)) if self.four_byte_asn => (sequence(&asn.to_be_bytes()), Vec::new()),
            Some((_, Ok(narrow))) => (sequence(&narrow.to_be_bytes()), Vec::new()),
            Some((asn, Err(_))) => (sequence(&AS_TRANS.to_be_bytes()), sequence(&asn.to_be_bytes())),
        };
        let (mut standard, mut large) = (Vec::new(), Vec::new());
        for community in &attributes.communities {
            match *community {
                Community::Standard(a, b) => standard.extend([a, b].into_iter().flat_map(u16::to_be_bytes)),
                Community::Large(a, b, c) => large.extend([a, b, c].into_iter().flat_map(u32::to_be_bytes)),
            }
        }
        let preference = self.external.is_none().then(|| attributes.local_preference.unwrap_or(100).to_be_bytes());
        [
            attribute(TRANSITIVE, ORIGIN, &[0]),
            attribute(TRANSITIVE, AS_PATH, &path),
            next_hop.map(|address| attribute(TRANSITIVE, NEXT_HOP, address)).unwrap_or_default(),
            preference.map(|value| attribute(TRANSITIVE, LOCAL_PREF, &value)).unwrap_or_default(),
            attribute(OPTIONAL | TRANSITIVE, COMMUNITIES, &standard),
            attribute(OPTIONAL | TRANSITIVE, AS4_PATH, &wide_path),
            attribute(OPTIONAL | TRANSITIVE, LARGE_COMMUNITIES, &large),
        ]
        .concat()
    }
}

/// Judges a router's UPDATE by RFC 7606. No route is taken in, so "treat as withdraw" and "attribute discard" both come
/// to nothing, and what is left are the faults that end a session: those that hide which prefixes were meant.
pub(super) fn check(body: &[u8]) -> Result<(), Notification> {
    let (mut reader, malformed_list) = (Reader(body), || Notification::new(3, 1, []));
    let mut field = || reader.u16().and_then(|length| reader.bytes(length.into()));
    let (withdrawn, attributes) = field().zip(field()).ok_or_else(malformed_list)?;
    // Section 5.3.
    if !are_prefixes(withdrawn, Family::V4) || !are_prefixes(reader.0, Family::V4) {
        return Err(Notification::new(3, 10, []));
    }
    let (mut attributes, mut seen, mut announces) = (Reader(attributes), [false; 2], !reader.0.is_empty());
    let mut faulty = false;
    while !attributes.0.is_empty() {
        let start = attributes.0;
        let Some((flags, kind, value)) = next_attribute(&mut attributes) else {
            // Section 4: the total length still says where the prefixes are, unless they are in this attribute.
            if start.get(1).is_some_and(|kind| [MP_REACH, MP_UNREACH].contains(kind)) {
                return Err(malformed_list());
            }
            faulty = true;
            break;
        };
        let whole = &start[..(start.len() - attributes.0.len()).min(MAX_MESSAGE - HEADER - 2)];
        if let MP_REACH | MP_UNREACH = kind {
            // Sections 3 (g), 5.3 and 7.11.
            if std::mem::replace(&mut seen[usize::from(kind - MP_REACH)], true) {
                return Err(malformed_list());
            }
            let sound = flags & (OPTIONAL | TRANSITIVE) == OPTIONAL && multiprotocol(kind, value) == Some(true);
            sound.then_some(()).ok_or_else(|| Notification::new(3, 9, whole))?;
            announces |= kind == MP_REACH;
        } else if flags & OPTIONAL == 0
            && !(1..=10).chain([16, AS4_PATH, 18, LARGE_COMMUNITIES]).any(|known| known == kind)
        {
            // RFC 4271, section 6.3, which RFC 7606 leaves as it is.
            return Err(Notification::new(3, 2, whole));
        } else {
            faulty |= is_faulty(kind, value);
        }
    }
    // Section 5.2: with a fault and no prefix in sight, some may have been missed.
    if faulty && !announces { Err(malformed_list()) } else { Ok(()) }
}

fn next_attribute<'a>(reader: &mut Reader<'a>) -> Option<(u8, u8, &'a [u8])> {
    let (flags, kind) = (reader.u8()?, reader.u8()?);
    let length = if flags & EXTENDED_LENGTH == 0 { reader.u8()?.into() } else { reader.u16()? };
    Some((flags, kind, reader.bytes(length.into())?))
}

/// Whether an attribute's length calls for "treat as withdraw" (RFC 7606, section 7; RFC 8092, section 6).
fn is_faulty(kind: u8, value: &[u8]) -> bool {
    match kind {
        ORIGIN => !matches!(value, [0..=2]),
        NEXT_HOP | 4 => value.len() != 4,
        COMMUNITIES => value.is_empty() || !value.len().is_multiple_of(4),
        LARGE_COMMUNITIES => value.is_empty() || !value.len().is_multiple_of(12),
        _ => false,
    }
}

/// Whether the next hop and the prefixes in a multiprotocol attribute are sound. Other families are not judged.
fn multiprotocol(kind: u8, value: &[u8]) -> Option<bool> {
    let mut reader = Reader(value);
    let (family, subfamily) = (family_of(reader.array()?), reader.u8()?);
    let Some(family) = family.filter(|_| subfamily == UNICAST) else { return Some(true) };
    if kind == MP_REACH {
        let length = reader.u8().filter(|length| matches!((family, length), (Family::V4, 4) | (_, 16 | 32)))?;
        reader.bytes(usize::from(length) + 1)?;
    }
    Some(are_prefixes(reader.0, family))
}

fn are_prefixes(bytes: &[u8], family: Family) -> bool {
    let mut reader = Reader(bytes);
    while let Some(length) = reader.u8() {
        if length > family.everything().max_prefix_len() || reader.bytes(length.div_ceil(8).into()).is_none() {
            return false;
        }
    }
    true
}
