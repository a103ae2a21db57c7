use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use marline_api::names::{ADDRESSES_ANNOTATION, POOL_ANNOTATION};

use super::{Assignment, annotation, ingress, is_ours};
use crate::net::Family;

/// What a Service asks of the allocator, and what it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The object's resourceVersion.
    pub version: String,
    /// In seconds since 1970. When addresses are scarce, the oldest Service is served first.
    pub created: i64,
    /// Whether it is a LoadBalancer that Marline may serve.
    pub ours: bool,
    pub families: Vec<Family>,
    /// Whether it wants an address in every family or none.
    pub needs_all: bool,
    pub pool: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Why the requested addresses make no sense.
    pub problem: Option<String>,
    /// The addresses in its status.
    pub current: Vec<Assignment>,
    /// Whether its status has any ingress entry, with an address or a host name.
    pub served: bool,
}

impl From<&core::Service> for Request {
    fn from(service: &core::Service) -> Self {
        let Some(spec) = &service.spec else { return Self::default() };
        let families: Vec<_> = spec.ip_families.iter().flatten().filter_map(|name| Family::named(name)).collect();
        let addresses = requested(service, spec, &families);
        Self {
            version: service.metadata.resource_version.clone().unwrap_or_default(),
            created: service.metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            ours: is_ours(spec),
            families,
            needs_all: spec.ip_family_policy.as_deref() != Some("PreferDualStack"),
            pool: annotation(service, POOL_ANNOTATION).map(excerpt),
            problem: addresses.as_ref().err().cloned(),
            addresses: addresses.unwrap_or_default(),
            current: Assignment::all(service),
            served: !ingress(service).is_empty(),
        }
    }
}

/// An annotation can be far longer than any name, and than a condition's message may be.
fn excerpt(text: &str) -> String {
    text.chars().take(256).collect()
}

fn requested(service: &core::Service, spec: &core::ServiceSpec, families: &[Family]) -> Result<Vec<IpAddr>, String> {
    let field = spec.load_balancer_ip.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let (source, text) = match (annotation(service, ADDRESSES_ANNOTATION), field) {
        (None, None) => return Ok(Vec::new()),
        (Some(annotated), Some(field)) if annotated != field => {
            return Err(format!("The annotation {ADDRESSES_ANNOTATION} and spec.loadBalancerIP differ; remove one"));
        }
        (Some(text), _) => (format!("The annotation {ADDRESSES_ANNOTATION}"), text),
        (None, Some(text)) => ("spec.loadBalancerIP".to_owned(), text),
    };
    let mut addresses: Vec<IpAddr> = Vec::new();
    for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let address =
            entry.parse().map_err(|_| format!("{source} has {:?}, which is no IP address", excerpt(entry)))?;
        let family = Family::of(address);
        if !families.contains(&family) {
            return Err(format!("{source} has {address}, but spec.ipFamilies does not include {family}"));
        }
        if addresses.iter().any(|other| family.has(*other)) {
            return Err(format!("{source} has two {family} addresses; a Service has one of each family"));
        }
        addresses.push(address);
    }
    Ok(addresses)
}
