//! Giving LoadBalancer Services their addresses.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ObjectReference, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use kube::{Api, Resource};
use marline_api::condition::Verdict;
use marline_api::names::{ASSIGNED_CONDITION, ASSIGNED_POOL_ANNOTATION, CLUSTER_NETWORK};
use marline_client::{Change, Cluster};
use marline_model::Name;
use marline_model::balancer::{Allocator, Assignment, Decision, Pools, Request};
use marline_model::parts::Part;
use serde_json::json;

use crate::events::Events;
use crate::leader::Candidate;
use crate::pools;

const RETRY: Duration = Duration::from_secs(1);
/// How MetalLB's manifests and its Helm chart label its controller.
const METALLB: [&str; 2] =
    ["app=metallb,component=controller", "app.kubernetes.io/name=metallb,app.kubernetes.io/component=controller"];

/// A Service as it is stored.
struct Stored {
    request: Request,
    reference: ObjectReference,
    generation: Option<i64>,
    annotation: Option<String>,
    conditions: Vec<Condition>,
}

impl Stored {
    /// `None` for a Service that neither has nor wants anything of a load balancer's.
    fn read(service: Service) -> Option<Self> {
        let stored = Self {
            request: Request::from(&service),
            reference: service.object_ref(&()),
            generation: service.metadata.generation,
            annotation: service.metadata.annotations.and_then(|mut all| all.remove(ASSIGNED_POOL_ANNOTATION)),
            conditions: service.status.and_then(|status| status.conditions).unwrap_or_default(),
        };
        let marked = stored.annotation.is_some() || stored.conditions.iter().any(|it| it.type_ == ASSIGNED_CONDITION);
        (stored.request.ours || stored.request.served || marked).then_some(stored)
    }

    /// The patch that makes the Service say `decision`, or with none takes Marline's marks off it; and whether the
    /// verdict is news. `None` if nothing differs.
    fn patch(&self, decision: Option<&Decision>) -> Option<(serde_json::Value, bool)> {
        let mut conditions = self.conditions.clone();
        let news = decision.is_some_and(|it| {
            it.verdict.record(&mut conditions, ASSIGNED_CONDITION, self.generation, jiff::Timestamp::now())
        });
        conditions.retain(|condition| decision.is_some() || condition.type_ != ASSIGNED_CONDITION);
        let annotation = decision.and_then(|it| Assignment::annotation(&it.assignments));
        let addresses = |all: &[Assignment]| all.iter().map(|it| it.address).collect::<Vec<_>>();
        let renumbered =
            decision.map(|it| addresses(&it.assignments)).filter(|new| *new != addresses(&self.request.current));
        if renumbered.is_none() && (&conditions, &annotation) == (&self.conditions, &self.annotation) {
            return None;
        }
        let metadata =
            json!({"resourceVersion": self.request.version, "annotations": {ASSIGNED_POOL_ANNOTATION: annotation}});
        let mut status = json!({"conditions": conditions});
        if let Some(addresses) = renumbered {
            status["loadBalancer"] =
                json!({"ingress": addresses.iter().map(|ip| json!({"ip": ip})).collect::<Vec<_>>()});
        }
        Some((json!({"metadata": metadata, "status": status}), news))
    }
}

#[derive(Default)]
struct Services {
    allocator: Allocator,
    stored: HashMap<Name, Stored>,
    synced: bool,
    /// The Services to look at, the oldest first.
    dirty: BTreeSet<(i64, Name)>,
    /// Those that a freed address could help.
    waiting: BTreeSet<(i64, Name)>,
}

impl Services {
    fn observe(&mut self, change: Change<Option<Stored>>) {
        let Change::Set(name, stored) = change else {
            self.synced = true;
            return;
        };
        let stored = stored.flatten();
        if self.allocator.observe(&name, stored.as_ref().map(|it| it.request.clone())) {
            self.dirty.append(&mut self.waiting);
        }
        if let Some(old) = self.stored.remove(&name) {
            self.waiting.remove(&(old.request.created, name.clone()));
        }
        if let Some(stored) = stored {
            self.dirty.insert((stored.request.created, name.clone()));
            self.stored.insert(name, stored);
        }
    }

    async fn reconcile(&mut self, writer: &Writer<'_>, name: &Name, off: Option<&Verdict>) -> kube::Result<()> {
        let Some(stored) = self.stored.get(name) else { return Ok(()) };
        let decision = match off {
            None => self.allocator.decide(name),
            Some(_) if stored.request.served && stored.annotation.is_some() => return Ok(()),
            Some(off) => (stored.request.ours && !stored.request.served)
                .then(|| Decision { assignments: Vec::new(), verdict: off.clone() }),
        };
        if decision.as_ref().is_some_and(|it| !it.verdict.ok || it.assignments.len() < stored.request.families.len()) {
            self.waiting.insert((stored.request.created, name.clone()));
        }
        let Some((patch, news)) = stored.patch(decision.as_ref()).filter(|_| writer.candidate.leads()) else {
            return Ok(());
        };
        let (namespace, name) = name.split_once('/').unwrap_or_default();
        let api = Api::<Service>::namespaced(writer.cluster.client.clone(), namespace);
        api.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        if let Some(decision) = decision.filter(|_| news) {
            writer.events.verdict(&stored.reference, "AssignAddress", &decision.verdict).await;
        }
        Ok(())
    }
}

struct Writer<'a> {
    cluster: &'a Cluster,
    candidate: &'a Candidate,
    events: &'a Events,
}

impl Writer<'_> {
    /// Whether a write needs another try. If its object has changed or gone, the watch will say so.
    fn failed(&self, kind: &str, name: &str, result: kube::Result<()>) -> bool {
        let error = result
            .err()
            .filter(|error| !matches!(error, kube::Error::Api(status) if [404, 409].contains(&status.code)));
        error.inspect(|error| self.cluster.complain(&format!("write the status of {kind} {name}"), error)).is_some()
    }
}

pub async fn run(cluster: &Cluster, candidate: &Candidate, events: &Events) {
    let client = || cluster.client.clone();
    let mut changes = cluster.watch(Api::all(client()), Config::default(), Stored::read);
    let mut pools = cluster.mirror(Api::all(client()), Config::default(), pools::Stored::read);
    let mut nodes = marline_client::nodes(cluster);
    let mut settings = marline_client::settings(cluster);
    let runs = |it: Deployment| {
        it.spec.and_then(|spec| spec.replicas) != Some(0) || it.status.and_then(|status| status.replicas) > Some(0)
    };
    let [mut plain, mut helm] =
        METALLB.map(|labels| cluster.mirror(Api::all(client()), Config::default().labels(labels), runs));

    let (writer, mut services) = (Writer { cluster, candidate, events }, Services::default());
    let (mut decided_with, mut retry) = (None, false);
    loop {
        tokio::select! {
            Some(change) = changes.next() => services.observe(change),
            () = pools.changed() => {}
            () = nodes.changed() => {}
            () = settings.changed() => {}
            () = plain.changed() => {}
            () = helm.changed() => {}
            () = tokio::time::sleep(RETRY), if retry => {}
        }
        while let Some(change) = changes.next().now_or_never().flatten() {
            services.observe(change);
        }
        let (true, Some(stored_pools), Some(nodes), Some(settings), Some(plain), Some(helm)) =
            (services.synced, pools.get(), nodes.get(), settings.get(), plain.get(), helm.get())
        else {
            continue;
        };
        let rival = plain.iter().chain(helm.iter()).find(|(_, runs)| **runs);
        let rival =
            rival.map(|(name, _)| format!("MetalLB's controller, Deployment {name}, assigns this cluster's addresses"));
        let off =
            Part::LoadBalancer.off(&settings.get(CLUSTER_NETWORK).cloned().unwrap_or_default(), None, rival.as_deref());
        let specs: Vec<_> = stored_pools.iter().map(|(name, stored)| (name.clone(), stored.pool.clone())).collect();
        let circumstances = Some((specs.clone(), nodes.clone(), off.clone()));
        if decided_with != circumstances {
            decided_with = circumstances;
            services.allocator.set_pools(Pools::new(specs));
            services.allocator.reserve(
                nodes.iter().flat_map(|(name, node)| node.addresses.iter().map(|it| (*it, name.clone()))).collect(),
            );
            services.dirty.extend(services.stored.iter().map(|(name, stored)| (stored.request.created, name.clone())));
        }

        retry = false;
        for (created, name) in std::mem::take(&mut services.dirty) {
            if writer.failed("Service", &name, services.reconcile(&writer, &name, off.as_ref()).await) {
                services.dirty.insert((created, name));
                retry = true;
            }
        }
        for (name, stored) in stored_pools.iter() {
            retry |= writer.failed(
                "LoadBalancerPool",
                name,
                stored.report(cluster, events, &services.allocator, off.as_ref()).await,
            );
        }
    }
}
