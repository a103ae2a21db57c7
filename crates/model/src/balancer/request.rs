use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use marline_api::ClusterNetworkSpec;
use marline_api::names::{ADDRESSES_ANNOTATION, LOAD_BALANCER_CLASS, POOL_ANNOTATION, SHARING_ANNOTATION};

use super::{Assignment, annotation, excerpt, ingress, recorded_pools};
use crate::labels::Labels;
use crate::net::{Family, Protocol};

/// The annotations for each wish. The first that a Service has counts.
const POOL: [&str; 3] = [POOL_ANNOTATION, "metallb.io/address-pool", "metallb.universe.tf/address-pool"];
const SHARING: [&str; 3] = [SHARING_ANNOTATION, "metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
const ADDRESSES: [&str; 6] = [
    ADDRESSES_ANNOTATION,
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "kube-vip.io/loadbalancerIPs",
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
];

/// What a Service asks of the allocator, and what it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The object's resourceVersion.
    pub version: String,
    /// In seconds since 1970. When addresses are scarce, the oldest Service is served first.
    pub created: i64,
    /// Whether its type is LoadBalancer.
    pub balancer: bool,
    pub class: Option<String>,
    pub labels: Labels,
    pub families: Vec<Family>,
    /// Whether it wants an address in every family or none.
    pub needs_all: bool,
    pub pool: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Why the requested addresses make no sense.
    pub problem: Option<String>,
    pub sharing_key: Option<String>,
    pub ports: Vec<(Protocol, u16)>,
    /// Whether it has `externalTrafficPolicy: Local`.
    pub local: bool,
    pub selector: Labels,
    /// The addresses in its status.
    pub current: Vec<Assignment>,
    /// The pool that the controller last recorded.
    pub origin: Option<String>,
    /// Whether its status has any ingress entry, with an address or a host name.
    pub served: bool,
}

impl Request {
    /// Whether it asks for a load balancer that Marline may be.
    pub fn is_ours(&self, settings: &ClusterNetworkSpec) -> bool {
        let settings = settings.load_balancer.as_ref();
        self.balancer
            && match &self.class {
                Some(class) => class == LOAD_BALANCER_CLASS || settings.is_some_and(|it| it.classes.contains(class)),
                None => settings.is_none_or(|it| it.require_class != Some(true)),
            }
    }

    pub(super) fn has_wish(&self) -> bool {
        self.pool.is_some() || !self.addresses.is_empty() || self.problem.is_some()
    }

    pub(super) fn common_port(&self, other: &Self) -> Option<String> {
        let (protocol, port) = self.ports.iter().find(|port| other.ports.contains(port))?;
        Some(format!("{} port {port}", protocol.name()))
    }

    /// Why the two cannot have one address, as the rest of a sentence that ends in the other's name.
    pub(super) fn obstacle(&self, other: &Self) -> Option<String> {
        if self.sharing_key.is_none() || self.sharing_key != other.sharing_key {
            return Some(if self.sharing_key.is_some() { ", which has not the same sharing key" } else { "" }.into());
        }
        // An address has one holder, which must have endpoints of both.
        let together = (!self.local && !other.local) || self.selector == other.selector;
        let apart = || ", which selects other pods. Give both externalTrafficPolicy: Cluster".to_owned();
        self.common_port(other).map(|port| format!(", which has {port} too")).or_else(|| (!together).then(apart))
    }
}

fn first_of<'a>(service: &'a core::Service, keys: &[&'static str]) -> Option<(&'static str, &'a str)> {
    keys.iter().find_map(|key| Some((*key, annotation(service, key)?)))
}

impl From<&core::Service> for Request {
    fn from(service: &core::Service) -> Self {
        let Some(spec) = &service.spec else { return Self::default() };
        let families: Vec<_> = spec.ip_families.iter().flatten().filter_map(|name| Family::named(name)).collect();
        let addresses = requested(service, spec, &families);
        let port = |it: &core::ServicePort| Some((Protocol::named(it.protocol.as_deref())?, it.port.try_into().ok()?));
        Self {
            version: service.metadata.resource_version.clone().unwrap_or_default(),
            created: service.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            balancer: spec.type_.as_deref() == Some("LoadBalancer"),
            class: spec.load_balancer_class.clone(),
            labels: Labels::of(&service.metadata.labels),
            families,
            needs_all: spec.ip_family_policy.as_deref() != Some("PreferDualStack"),
            pool: first_of(service, &POOL).map(|(_, name)| excerpt(name)),
            problem: addresses.as_ref().err().cloned(),
            addresses: addresses.unwrap_or_default(),
            sharing_key: first_of(service, &SHARING).map(|(_, key)| key.to_owned()),
            ports: spec.ports.iter().flatten().filter_map(port).collect(),
            local: spec.external_traffic_policy.as_deref() == Some("Local"),
            selector: Labels::of(&spec.selector),
            current: Assignment::all(service),
            origin: recorded_pools(service).next(),
            served: !ingress(service).is_empty(),
        }
    }
}

fn requested(service: &core::Service, spec: &core::ServiceSpec, families: &[Family]) -> Result<Vec<IpAddr>, String> {
    let field = spec.load_balancer_ip.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let (source, text) = match (first_of(service, &ADDRESSES), field) {
        (None, None) => return Ok(Vec::new()),
        (Some((key, text)), _) => (format!("The annotation {key}"), text),
        (None, Some(text)) => ("spec.loadBalancerIP".to_owned(), text),
    };
    let mut addresses: Vec<IpAddr> = Vec::new();
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let address: IpAddr =
            entry.parse().map_err(|_| format!("{source} has {:?}, which is no IP address", excerpt(entry)))?;
        let family = Family::of(address);
        if address.is_unspecified() {
            return Err(format!("{source} has {address}, but Marline asks no DHCP server; remove it to use a pool"));
        }
        if !families.contains(&family) {
            return Err(format!("{source} has {address}, but spec.ipFamilies does not include {family}"));
        }
        if addresses.iter().any(|other| family.has(*other)) {
            return Err(format!("{source} has two {family} addresses; a Service has one of each family"));
        }
        addresses.push(address);
    }
    // kube-vip sets both.
    if field.is_some_and(|field| !field.parse().is_ok_and(|field| addresses.contains(&field))) {
        return Err(format!("{source} and spec.loadBalancerIP differ; remove one"));
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::listed;

    fn request(annotations: Value, field: Option<&str>) -> Request {
        let spec = json!({"type": "LoadBalancer", "ipFamilies": ["IPv4", "IPv6"], "loadBalancerIP": field});
        Request::from(&serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap())
    }

    #[test]
    fn other_load_balancers_annotations_count_and_the_newest_prefix_wins() {
        for key in ADDRESSES {
            let both = request(json!({key: " 192.0.2.1, 2001:db8::1"}), Some("192.0.2.1"));
            assert_eq!(listed(both.addresses), "192.0.2.1, 2001:db8::1", "{key}");
            for (text, field, why) in
                [("192.0.2.1", Some("192.0.2.2"), "differ"), ("0.0.0.0", None, "DHCP"), ("x", None, "no IP")]
            {
                let problem = request(json!({key: text}), field).problem.unwrap();
                assert!(problem.contains(key) && problem.contains(why), "{problem}");
            }
        }
        let annotations = json!({"metallb.io/address-pool": "new", "metallb.universe.tf/address-pool": "old", "metallb.universe.tf/allow-shared-ip": "k"});
        let read = request(annotations, None);
        assert_eq!((read.pool.as_deref(), read.sharing_key.as_deref()), (Some("new"), Some("k")));
    }

    #[test]
    fn the_settings_say_which_classes_are_served() {
        for (settings, expected) in [
            (json!({}), [true, true, false]),
            (json!({"classes": ["other"]}), [true, true, true]),
            (json!({"requireClass": true}), [false, true, false]),
        ] {
            let settings = serde_json::from_value(json!({"loadBalancer": settings})).unwrap();
            let served = |class: Option<&str>| {
                Request { class: class.map(Into::into), ..request(json!({}), None) }.is_ours(&settings)
            };
            assert_eq!([None, Some(LOAD_BALANCER_CLASS), Some("other")].map(served), expected);
        }
    }
}
