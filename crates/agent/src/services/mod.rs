//! The Service proxy on this node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use kube::Api;
use kube::runtime::watcher::Config;
use marline_api::condition::Verdict;
use marline_client::Change;
use marline_kernel::nft::Lazy;
use marline_kernel::process;
use marline_kernel::services::Services;
use marline_model::Name;
use marline_model::balancer::Balanced;
use marline_model::parts::Part;
use marline_model::services::{Frontend, Index, Place, Scope, Service, Slice};
use tokio::sync::watch;

use crate::context::{Context, View, every};
use crate::report::Failure;

/// How often a failed step is tried again, and a rival looked for.
const RECHECK: Duration = Duration::from_secs(1);
/// kube-proxy's metrics port.
const RIVAL_PORT: u16 = 10249;
/// How long kube-proxy must be gone, so that its restart is not taken for its removal.
const RIVAL_GONE: Duration = Duration::from_secs(10);
/// The most watch events that go into one transaction.
const BURST: usize = 1000;

/// What the load balancer needs from the Services.
#[derive(Default)]
pub struct Summary {
    /// Whether `balanced` is complete.
    pub synced: bool,
    /// Whether the kernel has the rules, or they are another proxy's job.
    pub serving: bool,
    pub balanced: BTreeMap<Name, Balanced>,
}

enum Event {
    Service(Change<Service>),
    Slice(Change<Option<Slice>>),
}

/// What the kernel is known to hold.
#[derive(PartialEq)]
enum Applied {
    Unknown,
    Nothing,
    Everything(Scope),
}

struct Proxy {
    context: Context,
    index: Index,
    synced: (bool, bool),
    kernel: Lazy<Services>,
    applied: Applied,
    rival_seen: Option<Instant>,
    summary: watch::Sender<Summary>,
}

pub async fn run(context: Context, summary: watch::Sender<Summary>) -> anyhow::Result<()> {
    let (cluster, client) = (&context.cluster, &context.cluster.client);
    let services = cluster.watch(
        Api::<k8s_openapi::api::core::v1::Service>::all(client.clone()),
        Config::default(),
        Service::from,
    );
    let slices = cluster.watch(
        Api::all(client.clone()),
        Config::default().labels("!service.kubernetes.io/headless"),
        Slice::read,
    );
    let mut events = futures::stream::select(services.map(Event::Service), slices.map(Event::Slice));
    let mut proxy = Proxy {
        context,
        index: Index::default(),
        synced: (false, false),
        kernel: Lazy::default(),
        applied: Applied::Unknown,
        rival_seen: None,
        summary,
    };
    let mut recheck = every(RECHECK);
    proxy.look_for_rival();
    loop {
        tokio::select! {
            Some(first) = events.next() => {
                let ready = std::iter::from_fn(|| events.next().now_or_never().flatten());
                std::iter::once(first).chain(ready).take(BURST).for_each(|event| proxy.observe(event));
            }
            () = proxy.kernel.disturbed() => proxy.applied = Applied::Unknown,
            () = proxy.context.changed() => {}
            _ = recheck.tick() => proxy.look_for_rival(),
        }
        if let Some(view) = proxy.context.view().filter(|_| proxy.synced == (true, true)) {
            proxy.step(&view);
        }
    }
}

impl Proxy {
    fn observe(&mut self, event: Event) {
        match event {
            Event::Service(Change::Set(name, service)) => self.index.set_service(name, service),
            Event::Slice(Change::Set(name, slice)) => self.index.set_slice(name, slice.flatten()),
            Event::Service(Change::Synced) => self.synced.0 = true,
            Event::Slice(Change::Synced) => self.synced.1 = true,
        }
    }

    fn look_for_rival(&mut self) {
        let earlier = self.rival_seen.filter(|seen| seen.elapsed() < RIVAL_GONE);
        self.rival_seen = process::root_listens_on(RIVAL_PORT).then(Instant::now).or(earlier);
    }

    fn step(&mut self, view: &View) {
        let addresses: Vec<_> = view.node.primary_addresses().collect();
        let (node, zone) = (self.context.options.node_name.as_str().into(), view.node.zone.clone());
        self.index.set_place(Place { node, zone, node_port_addresses: addresses.clone(), addresses });
        let changes = self.index.take_changes();
        let outcome = self.converge(view, &changes.frontends);
        // The rules come first, so that an address is announced only where it is served.
        self.summary.send_if_modified(|summary| {
            let mut changed = (summary.synced, summary.serving) != (true, outcome.is_ok());
            (summary.synced, summary.serving) = (true, outcome.is_ok());
            for name in changes.services {
                let new = self.index.balanced(&name);
                changed |= summary.balanced.remove(&name) != new;
                summary.balanced.extend(new.map(|new| (name, new)));
            }
            changed
        });
        self.context.report.part(Part::Services, outcome);
    }

    fn converge(&mut self, view: &View, changed: &[Frontend]) -> Result<Verdict, Failure> {
        let applied = std::mem::replace(&mut self.applied, Applied::Unknown);
        if let Some(off) = view.off(Part::Services, self.rival_seen.map(|_| "kube-proxy runs on this node")) {
            if applied != Applied::Nothing {
                self.kernel.remove()?;
            }
            self.applied = Applied::Nothing;
            return Ok(off);
        }
        let (scope, index, kernel) = (Scope { pods: view.node.pod_ranges.clone() }, &self.index, self.kernel.get()?);
        let in_step = matches!(&applied, Applied::Everything(applied) if *applied == scope);
        // A change fails if something else has touched the table, and reading the table again mends that.
        if !in_step || kernel.apply(changed.iter().map(|it| (*it, index.forwarding(*it)))).is_err() {
            let started = Instant::now();
            let changes = kernel.sync(&scope, index.frontends().filter_map(|it| Some((it, index.forwarding(it)?))))?;
            tracing::info!("Services: compared all rules and made {changes} changes in {:.1?}", started.elapsed());
            process::release_memory();
        }
        self.applied = Applied::Everything(scope);
        Ok(Verdict::good("Running", "Services are translated on this node"))
    }
}
