//! What there is to decide.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Link, rank};
use crate::Name;

/// All nodes derive the same plan from the cluster's objects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// The nodes that take part, with their addresses.
    pub nodes: BTreeMap<Name, Vec<IpAddr>>,
    /// What is held: each an address, or the first of a prefix that moves as one.
    pub addresses: BTreeMap<IpAddr, Candidates>,
    pub scopes: Vec<Scope>,
}

/// Which nodes may hold an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Candidates {
    /// If present, no others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only: Option<BTreeSet<Name>>,
    /// Positions among the plan's scopes, which add up. With none, any node on its usual links.
    pub scopes: BTreeSet<usize>,
    /// Another address by which nodes are ranked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranked_as: Option<IpAddr>,
    /// For a prefix, its addresses that are in use.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub within: BTreeSet<IpAddr>,
}

/// Nodes and links to announce from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    /// If present, no others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<BTreeSet<Name>>,
    /// With none, the usual links.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub weights: BTreeMap<Name, u32>,
}

static ANYWHERE: Scope = Scope { nodes: None, interfaces: Vec::new(), weights: BTreeMap::new() };

impl Plan {
    /// The entry of `addresses` that stands for an address in use.
    pub fn unit_of(&self, address: IpAddr) -> Option<IpAddr> {
        let (unit, candidates) = self.addresses.range(..=address).next_back()?;
        let covers = if candidates.within.is_empty() { *unit == address } else { candidates.within.contains(&address) };
        covers.then_some(*unit)
    }

    /// The addresses in use that an entry of `addresses` stands for.
    pub fn in_use(&self, unit: IpAddr) -> impl Iterator<Item = IpAddr> {
        let within = self.addresses.get(&unit).map(|candidates| &candidates.within).filter(|it| !it.is_empty());
        within.into_iter().flatten().copied().chain(within.is_none().then_some(unit))
    }

    /// The scopes in which `node` may announce `unit`.
    pub fn scopes_for(&self, unit: IpAddr, node: &str) -> impl Iterator<Item = &Scope> + Clone {
        let positions = self.addresses.get(&unit).into_iter().flat_map(|candidates| &candidates.scopes);
        let scopes = positions.clone().filter_map(|position| self.scopes.get(*position));
        let all = scopes.chain(positions.clone().next().is_none().then_some(&ANYWHERE));
        all.filter(move |scope| scope.nodes.as_ref().is_none_or(|nodes| nodes.contains(node)))
    }

    /// Whether the cluster's objects let `node` hold `unit`. Its links may still keep it from doing so.
    pub fn allows(&self, unit: IpAddr, node: &str) -> bool {
        let only = self.addresses.get(&unit).and_then(|candidates| candidates.only.as_ref());
        only.is_none_or(|only| only.contains(node)) && self.scopes_for(unit, node).next().is_some()
    }

    /// Those of a node's `links` on which it announces `unit`, each with whether it surely leads to the clients: the
    /// named ones, and the usual ones. These are the links in the address's subnet. With none, they are all that have
    /// an address, since a router may ask anywhere; but only while a primary link works.
    pub fn links<'a>(
        &'a self,
        unit: IpAddr,
        node: &'a str,
        links: &'a [Link],
    ) -> impl Iterator<Item = (&'a Link, bool)> {
        let scopes = self.scopes_for(unit, node);
        let usual = scopes.clone().any(|scope| scope.interfaces.is_empty());
        let anywhere =
            usual && !links.iter().any(|link| link.is_on_subnet_of(unit)) && links.iter().any(|link| link.primary);
        links.iter().filter_map(move |link| {
            let sure = (usual && link.is_on_subnet_of(unit))
                || scopes.clone().any(|scope| scope.interfaces.contains(&link.name));
            (sure || (anywhere && !link.addresses.is_empty())).then_some((link, sure))
        })
    }

    /// Lower is better.
    pub fn rank(&self, unit: IpAddr, node: &str) -> impl Ord + use<> {
        let weight: u32 = self.scopes_for(unit, node).filter_map(|scope| scope.weights.get(node)).sum();
        (Reverse(weight), rank(node, self.addresses.get(&unit).and_then(|it| it.ranked_as).unwrap_or(unit)))
    }
}
