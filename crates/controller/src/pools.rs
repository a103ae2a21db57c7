//! The status of pools.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::{Api, Resource};
use marline_api::condition::Verdict;
use marline_api::{LoadBalancerPool, LoadBalancerPoolStatus};
use marline_client::Cluster;
use marline_model::balancer::{Allocator, Pool};
use serde_json::json;

use crate::events::Events;

/// A pool as it is stored.
#[derive(Clone, PartialEq)]
pub struct Stored {
    pub pool: Pool,
    reference: ObjectReference,
    generation: Option<i64>,
    /// `None` for a pool that cannot be read.
    status: Option<LoadBalancerPoolStatus>,
}

impl Stored {
    pub fn read(object: DeserializeGuard<LoadBalancerPool>) -> Self {
        Self {
            pool: marline_client::read_pool(&object),
            reference: ObjectReference {
                resource_version: object.meta().resource_version.clone(),
                ..object.object_ref(&())
            },
            generation: object.meta().generation,
            status: object.0.ok().map(|pool| pool.status.unwrap_or_default()),
        }
    }

    /// Writes the status if it differs. `off` is why no pool gives out addresses, if none does.
    pub async fn report(
        &self,
        cluster: &Cluster,
        events: &Events,
        allocator: &Allocator,
        off: Option<&Verdict>,
    ) -> kube::Result<()> {
        let name = self.reference.name.as_deref().unwrap_or_default();
        let Some((_, pool)) = allocator.pools().get(name) else { return Ok(()) };
        let verdict = pool
            .problem
            .as_ref()
            .or(off)
            .cloned()
            .unwrap_or_else(|| Verdict::good("Valid", "The pool gives out addresses"));
        let (assigned, available) = allocator.usage(pool);
        let mut status = self.status.clone().unwrap_or_default();
        (status.assigned, status.available) =
            (assigned.try_into().ok(), Some(available.try_into().unwrap_or(i64::MAX)));
        // Nothing is known of what an unreadable pool's status says, so what is written must always be the same.
        let now = if self.status.is_some() { jiff::Timestamp::now() } else { jiff::Timestamp::UNIX_EPOCH };
        let news = verdict.record(&mut status.conditions, "Ready", self.generation, now);
        if Some(&status) != self.status.as_ref() {
            let patch = json!({"metadata": {"resourceVersion": self.reference.resource_version}, "status": status});
            let api = Api::<DeserializeGuard<LoadBalancerPool>>::all(cluster.client.clone());
            api.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
            if news && !verdict.ok && self.status.is_some() {
                events.verdict(&self.reference, "Validate", &verdict).await;
            }
        }
        Ok(())
    }
}
