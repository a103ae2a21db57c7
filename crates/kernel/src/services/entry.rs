//! What one frontend puts into the table.

use std::collections::HashSet;
use std::net::SocketAddr;

use marline_model::fingerprint;
use marline_model::net::Protocol;
use marline_model::services::{Affinity, Forwarding, Frontend, Kind};

use super::layout::*;
use crate::nft::{Chain, Element, Field, Key, Rule, Value};

/// A frontend with its backends in the order of their slots.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub frontend: Frontend,
    pub forwarding: &'a Forwarding,
}

pub(super) fn key(frontend: Frontend) -> Key {
    Key(Vec::with_capacity(28)).address(frontend.address).protocol(frontend.protocol).port(frontend.port)
}

/// The inverse of [`key`].
pub(super) fn frontend(key: &Key) -> Option<Frontend> {
    let (address, &[protocol, _, _, _, high, low, ..]) = key.0.split_last_chunk::<8>()?;
    Some(Frontend {
        address: crate::netfilter::address(address)?,
        protocol: Protocol::numbered(protocol)?,
        port: u16::from_be_bytes([high, low]),
    })
}

impl<'a> Entry<'a> {
    fn sides(self) -> impl Iterator<Item = (&'static Side, &'a [SocketAddr])> {
        let outside = self.forwarding.outside.as_deref().map(|backends| (&LOCAL, backends));
        [(&CLUSTER, &self.forwarding.backends[..])].into_iter().chain(outside)
    }

    /// The sides that have a chain of their own for affinity.
    fn sticky(self) -> impl Iterator<Item = (&'static Side, &'a [SocketAddr], Affinity)> {
        self.sides()
            .filter(|(_, all)| !all.is_empty())
            .filter_map(|(side, all)| Some((side, all, self.forwarding.affinity?)))
    }

    fn chain_name(self, side: &Side) -> String {
        format!("{}_affinity_{:016x}", side.name, fingerprint(self.frontend.to_string().as_bytes()))
    }

    /// Its own elements, without the slots.
    pub fn flags(self) -> impl Iterator<Item = Element> {
        let (forwarding, key) = (self.forwarding, key(self.frontend));
        let external = forwarding.kind != Kind::ClusterIp;
        let largest = self.sides().map(|(_, backends)| backends.len()).max().unwrap_or(0);
        let sets = [
            (&FRONTENDS, true),
            (&RESTRICTED, !forwarding.sources.is_empty()),
            (&CLUSTER_POLICY, external && forwarding.outside.is_none()),
            (&LOCAL_POLICY, forwarding.outside.is_some()),
            (&ELSEWHERE, forwarding.elsewhere),
        ];
        let sets = sets.into_iter().chain(LARGE.iter().map(|(above, set)| (set, largest > *above)));
        let mut elements: Vec<_> =
            sets.filter(|(_, member)| *member).map(|(set, _)| set.element(key.clone())).collect();
        let destination = || Key::default().address(self.frontend.address).port(self.frontend.port);
        elements.extend(
            forwarding.sources.iter().map(|range| sources(self.frontend.protocol).range(destination(), *range)),
        );
        elements.extend(
            self.sticky().map(|(side, ..)| side.affinity.entry(key.clone(), Value::Jump(self.chain_name(side)))),
        );
        elements.into_iter()
    }

    pub fn slots(self) -> impl Iterator<Item = Element> {
        self.sides()
            .flat_map(move |(side, all)| all.iter().enumerate().map(move |(at, it)| slot(side, self.frontend, at, *it)))
    }

    /// The elements that other frontends may need too.
    pub fn shared(self) -> impl Iterator<Item = Element> {
        let cluster_ip = (self.forwarding.kind == Kind::ClusterIp).then_some(self.frontend.address);
        let local = self.forwarding.outside.iter().flatten().map(SocketAddr::ip);
        let hairpin = self.forwarding.hairpin.iter().copied().chain(local);
        let hairpin = hairpin.map(|address| HAIRPIN.element(Key::default().address(address).address(address)));
        hairpin.chain(cluster_ip.map(|address| CLUSTER_IPS.element(Key::default().address(address))))
    }

    /// The key in `TOKENS` of each backend that has affinity.
    pub fn token_keys(self) -> impl Iterator<Item = Key> {
        self.sticky()
            .flat_map(|(_, backends, affinity)| backends.iter().map(move |backend| token_key(affinity, *backend)))
    }

    /// Its affinity chains. Each sends a known client to its backend, and else draws one and remembers it. If the
    /// set of clients is full, no rule matches and the shared chains pick.
    pub fn chains(self, token: impl Fn(&Key) -> u32) -> Vec<Chain> {
        let rule = || Rule::new(self.frontend.family());
        let chain = |(side, backends, affinity): (&Side, &[SocketAddr], Affinity)| {
            let (mut known, mut new) = (Vec::new(), Vec::new());
            let mut backends = backends.to_vec();
            backends.sort_unstable();
            for (backend, left) in backends.iter().zip((1..=backends.len() as u32).rev()) {
                let client = [Field::Saddr, Field::Constant(token(&token_key(affinity, *backend)))];
                let send = |rule: Rule| {
                    rule.remember(&client, &CLIENTS, affinity.seconds)
                        .protocol(self.frontend.protocol)
                        .dnat_to(*backend)
                };
                known.push(send(rule().within(&client, &CLIENTS)));
                new.push(send(rule().one_in(left)));
            }
            Chain::new(self.chain_name(side), known.into_iter().chain(new))
        };
        self.sticky().map(chain).collect()
    }
}

pub(super) fn slot(side: &'static Side, frontend: Frontend, number: usize, backend: SocketAddr) -> Element {
    side.slots.entry(key(frontend).number(number as u32), Value::Data(Key::default().socket(backend)))
}

fn token_key(affinity: Affinity, backend: SocketAddr) -> Key {
    let id = fingerprint(format!("{} {backend}", affinity.port).as_bytes());
    Key::default().number((id >> 32) as u32).number(id as u32)
}

/// Puts the sorted `backends` into the order of slots that moves the fewest from where `old` has them.
pub(super) fn arrange(backends: &mut Vec<SocketAddr>, old: impl Iterator<Item = Option<SocketAddr>>) {
    backends.truncate(MAX_SLOTS);
    let mut placed = HashSet::new();
    let stays = |old: &SocketAddr| backends.binary_search(old).is_ok();
    let kept: Vec<_> =
        old.take(backends.len()).map(|old| old.filter(|old| stays(old) && placed.insert(*old))).collect();
    let mut others = backends.iter().copied().filter(|backend| !placed.contains(backend));
    let slots = kept.into_iter().chain(std::iter::repeat(None)).take(backends.len());
    let arranged: Vec<_> = slots.filter_map(|kept| kept.or_else(|| others.next())).collect();
    backends.copy_from_slice(&arranged);
}
