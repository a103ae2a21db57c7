//! The ways in which a pool's addresses are announced.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use marline_api::{BgpAdvertisement, Layer2Advertisement};

use crate::bgp::{Attributes, Community};
use crate::labels::{Labels, Selectors};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layer2 {
    pub interfaces: Vec<String>,
    pub nodes: Selectors,
    pub services: Selectors,
    pub weights: Vec<(u32, Selectors)>,
}

impl Layer2 {
    pub(super) fn read(entry: &Layer2Advertisement) -> Result<Self, String> {
        let weight = |it: &marline_api::Preference| {
            let weight = u32::try_from(it.weight).ok().filter(|weight| (1..=100).contains(weight));
            let weight = weight.ok_or("a weight in preferredNodeSelectors is not from 1 to 100")?;
            Ok((weight, Selectors::read("preferredNodeSelectors", std::slice::from_ref(&it.preference))?))
        };
        Ok(Self {
            interfaces: entry.interfaces.clone(),
            nodes: Selectors::read("nodeSelectors", &entry.node_selectors)?,
            services: Selectors::read("serviceSelectors", &entry.service_selectors)?,
            weights: entry.preferred_node_selectors.iter().map(weight).collect::<Result<_, String>>()?,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bgp {
    pub routers: Vec<String>,
    pub nodes: Selectors,
    pub services: Selectors,
    pub attributes: Arc<Attributes>,
    /// For IPv4 and for IPv6.
    lengths: [Option<u8>; 2],
}

impl Bgp {
    pub(super) fn read(entry: &BgpAdvertisement) -> Result<Self, String> {
        let length = |field: &str, length: Option<i32>, most: u8| {
            let check = |length| u8::try_from(length).ok().filter(|it| (1..=most).contains(it));
            length.map(|length| check(length).ok_or_else(|| format!("{field} is not from 1 to {most}"))).transpose()
        };
        let preference = entry.local_preference.map(u32::try_from).transpose();
        Ok(Self {
            routers: entry.routers.clone(),
            nodes: Selectors::read("nodeSelectors", &entry.node_selectors)?,
            services: Selectors::read("serviceSelectors", &entry.service_selectors)?,
            attributes: Arc::new(Attributes {
                communities: Community::read("communities", &entry.communities)?,
                local_preference: preference.map_err(|_| "the local preference does not fit into 32 bits")?,
            }),
            lengths: [
                length("aggregationLength", entry.aggregation_length, 32)?,
                length("aggregationLengthV6", entry.aggregation_length_v6, 128)?,
            ],
        })
    }

    /// Whether it has this router told of a Service with these labels.
    pub fn concerns(&self, service: &Labels, router: &str) -> bool {
        self.services.matches(service) && (self.routers.is_empty() || self.routers.iter().any(|it| it == router))
    }

    /// The route that stands for `address`.
    pub fn prefix(&self, address: IpAddr) -> IpNet {
        let aggregate =
            self.lengths[usize::from(address.is_ipv6())].and_then(|length| IpNet::new(address, length).ok());
        aggregate.map_or(address.into(), |prefix| prefix.trunc())
    }
}
