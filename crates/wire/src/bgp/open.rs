//! The OPEN message and its capabilities (RFC 5492).

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use marline_model::net::Family;

use super::message::{Kind, Notification, frame};
use super::{AS_TRANS, RESTART_SECONDS, UNICAST, afi, family_of};
use crate::reader::Reader;

const VERSION: u8 = 4;
const CAPABILITIES: u8 = 2;
/// RFC 4760, 2918, 8950, 4724 and 6793.
const MULTIPROTOCOL: u8 = 1;
const ROUTE_REFRESH: u8 = 2;
const EXTENDED_NEXT_HOP: u8 = 5;
const GRACEFUL_RESTART: u8 = 64;
const FOUR_BYTE_ASN: u8 = 65;
/// IPv4 unicast routes with IPv6 next hops.
const IPV4_OVER_IPV6: [u8; 6] = [0, 1, 0, UNICAST, 0, 2];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub id: Ipv4Addr,
    pub families: BTreeSet<Family>,
    pub four_byte_asn: bool,
    pub extended_next_hop: bool,
    pub restart: Option<Restart>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Restart {
    /// Whether this is the first session of a new process.
    pub restarted: bool,
    /// Whether the routes of the last session have worked all along.
    pub forwarding: bool,
}

impl Open {
    pub fn message(&self) -> Vec<u8> {
        let mut capabilities = Vec::new();
        let mut add = |code: u8, value: &[u8]| capabilities.extend([&[code, value.len() as u8][..], value].concat());
        self.families.iter().for_each(|family| add(MULTIPROTOCOL, &[&afi(*family)[..], &[0, UNICAST]].concat()));
        add(ROUTE_REFRESH, &[]);
        if self.extended_next_hop {
            add(EXTENDED_NEXT_HOP, &IPV4_OVER_IPV6);
        }
        if let Some(restart) = self.restart {
            let families = self
                .families
                .iter()
                .flat_map(|it| afi(*it).into_iter().chain([UNICAST, u8::from(restart.forwarding) << 7]));
            let time = RESTART_SECONDS | u16::from(restart.restarted) << 15;
            add(GRACEFUL_RESTART, &time.to_be_bytes().into_iter().chain(families).collect::<Vec<_>>());
        }
        if self.four_byte_asn {
            add(FOUR_BYTE_ASN, &self.asn.to_be_bytes());
        }
        let (asn, length) = (u16::try_from(self.asn).unwrap_or(AS_TRANS), capabilities.len() as u8);
        let fixed = [&[VERSION][..], &asn.to_be_bytes(), &self.hold_seconds.to_be_bytes(), &self.id.octets()].concat();
        frame(Kind::Open, &[&fixed[..], &[length + 2, CAPABILITIES, length], &capabilities].concat())
    }

    /// The checks are those of RFC 4271, section 6.2, that need no configuration.
    pub fn read(body: &[u8]) -> Result<Self, Notification> {
        let (mut reader, malformed) = (Reader(body), || Notification::new(2, 0, []));
        if reader.u8() != Some(VERSION) {
            return Err(Notification::new(2, 1, [0, VERSION]));
        }
        let (Some(asn), Some(hold_seconds), Some(id)) = (reader.u16(), reader.u16(), reader.array::<4>()) else {
            return Err(malformed());
        };
        let (asn, id, families) = (asn.into(), id.into(), BTreeSet::new());
        let mut open =
            Self { asn, hold_seconds, id, families, four_byte_asn: false, extended_next_hop: false, restart: None };
        let mut multiprotocol = false;
        for (kind, value) in parameters(reader).ok_or_else(malformed)? {
            if kind != CAPABILITIES {
                return Err(Notification::new(2, 4, []));
            }
            for (code, value) in entries(Reader(value), false).ok_or_else(malformed)? {
                multiprotocol |= code == MULTIPROTOCOL;
                open.take_in(code, value).ok_or_else(malformed)?;
            }
        }
        open.families.extend((!multiprotocol).then_some(Family::V4));
        match (open.hold_seconds, open.id) {
            (1 | 2, _) => Err(Notification::new(2, 6, [])),
            (_, Ipv4Addr::UNSPECIFIED) => Err(Notification::new(2, 3, [])),
            _ => Ok(open),
        }
    }

    fn take_in(&mut self, code: u8, value: &[u8]) -> Option<()> {
        match code {
            MULTIPROTOCOL => {
                let [high, low, _, kind] = value.try_into().ok()?;
                self.families.extend(family_of([high, low]).filter(|_| kind == UNICAST));
            }
            EXTENDED_NEXT_HOP => self.extended_next_hop |= value.chunks(6).any(|entry| entry == IPV4_OVER_IPV6),
            GRACEFUL_RESTART => {
                let forwarding = value.get(2..)?.chunks(4).any(|entry| matches!(entry, [.., 0x80..=0xff]));
                self.restart = Some(Restart { restarted: *value.first()? >= 0x80, forwarding });
            }
            FOUR_BYTE_ASN => (self.asn, self.four_byte_asn) = (u32::from_be_bytes(value.try_into().ok()?), true),
            _ => {}
        }
        Some(())
    }
}

/// The optional parameters, whose lengths may take two bytes (RFC 9072).
fn parameters(mut reader: Reader<'_>) -> Option<Vec<(u8, &[u8])>> {
    let mut length = u16::from(reader.u8()?);
    let wide = length > 0 && reader.0.first() == Some(&255);
    if wide {
        reader.u8()?;
        length = reader.u16()?;
    }
    (reader.0.len() == usize::from(length)).then(|| entries(reader, wide))?
}

fn entries(mut reader: Reader<'_>, wide: bool) -> Option<Vec<(u8, &[u8])>> {
    let mut entries = Vec::new();
    while let Some(kind) = reader.u8() {
        let length = if wide { reader.u16()? } else { reader.u8()?.into() };
        entries.push((kind, reader.bytes(length.into())?));
    }
    Some(entries)
}
