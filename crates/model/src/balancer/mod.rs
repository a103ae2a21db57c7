//! Load balancers: which address a Service gets, and which nodes may announce it.

mod allocate;
mod announce;
mod pool;
mod request;

use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use marline_api::names::{ASSIGNED_CONDITION, ASSIGNED_POOL_ANNOTATION, LOAD_BALANCER_CLASS};

pub use allocate::{Allocator, Decision};
pub use announce::{Balanced, plan};
pub use pool::{Pool, Pools, Range};
pub use request::Request;

/// An address of a Service, with the pool that it came from if Marline has recorded one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub address: IpAddr,
    pub pool: Option<String>,
}

impl Assignment {
    /// The addresses in a Service's status.
    fn all(service: &core::Service) -> Vec<Self> {
        let pools: Vec<_> = annotation(service, ASSIGNED_POOL_ANNOTATION).iter().flat_map(|it| it.split(',')).collect();
        let addresses = ingress(service).iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok());
        let pool = |position| pools.get(position).or(pools.first()).map(|pool: &&str| (*pool).to_owned());
        addresses.enumerate().map(|(position, address)| Self { address, pool: pool(position) }).collect()
    }

    /// The addresses that the controller has given out or adopted. Any others belong to another load balancer, even
    /// if a pool contains them. The condition outlasts an edit that drops the annotation.
    pub(crate) fn adopted(service: &core::Service) -> Vec<Self> {
        let mut conditions = service.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let adopted = annotation(service, ASSIGNED_POOL_ANNOTATION).is_some()
            || conditions.any(|it| it.type_ == ASSIGNED_CONDITION && it.status == "True");
        if adopted && service.spec.as_ref().is_some_and(is_ours) { Self::all(service) } else { Vec::new() }
    }

    /// The value of the annotation that records the pools: one name, or one for each address if they differ.
    pub fn annotation(assignments: &[Self]) -> Option<String> {
        let pools: Vec<_> = assignments.iter().map(|it| it.pool.as_deref()).collect::<Option<_>>()?;
        let first = pools.first()?;
        Some(if pools.iter().all(|pool| pool == first) { (*first).to_owned() } else { pools.join(",") })
    }
}

/// Whether the Service asks for a load balancer that Marline may be.
fn is_ours(spec: &core::ServiceSpec) -> bool {
    spec.type_.as_deref() == Some("LoadBalancer")
        && spec.load_balancer_class.as_deref().is_none_or(|class| class == LOAD_BALANCER_CLASS)
}

pub(crate) fn ingress(service: &core::Service) -> &[core::LoadBalancerIngress] {
    service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_deref()).unwrap_or_default()
}

fn annotation<'a>(service: &'a core::Service, key: &str) -> Option<&'a str> {
    service.metadata.annotations.as_ref()?.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}
