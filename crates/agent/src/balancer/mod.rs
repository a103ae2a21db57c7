//! The load balancer on this node. `elect` runs the election and answers ARP and NDP; this side does for it
//! everything that could block.

mod elect;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::runtime::watcher::Config;
use marline_api::condition::Verdict;
use marline_api::names::{HEARTBEAT_PORT, HEARTBEAT_SECRET, HEARTBEAT_SIGNING_KEY, NAMESPACE};
use marline_client::Mirror;
use marline_kernel::balancer::Guard;
use marline_kernel::nft::Lazy;
use marline_kernel::packet::Groups;
use marline_model::balancer::{self, Pool, Pools};
use marline_model::election::{Claims, Link, Plan, Record, Records};
use marline_model::listed;
use marline_model::node::EXCLUDE_LABEL;
use marline_model::parts::Part;
use marline_wire::heartbeat::Keys;
use marline_wire::neighbour::solicited_node_group;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::elect::{Inputs, Outputs};
use crate::context::{Context, View, every};
use crate::files::StateFile;
use crate::report::Failure;
use crate::services::Summary;

/// How often a failed step is tried again.
const RECHECK: Duration = Duration::from_secs(2);
const MIN_KEY_BYTES: usize = 16;

/// The entries of the heartbeat Secret.
type Secrets = BTreeMap<String, Vec<u8>>;

/// All that the election needs, so that it can start while the API server is away, or is behind one of its
/// addresses.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Saved {
    secrets: Secrets,
    plan: Option<Arc<Plan>>,
    claims: Claims,
    peers: Arc<Records>,
    /// The boot in which the kernel got the Services' rules, if it has.
    serving_boot: Option<String>,
}

struct Balancer {
    context: Context,
    pools: Mirror<Pool>,
    secret: Mirror<Secrets>,
    summary: watch::Receiver<Summary>,
    inputs: watch::Sender<Option<Inputs>>,
    outputs: watch::Receiver<Outputs>,
    boot: String,
    state: Saved,
    file: StateFile,
    on_disk: Saved,
    guard: Lazy<Guard>,
    guarded: Option<Vec<IpAddr>>,
    groups: Groups,
}

/// Ends once `stopping` is set and the peers know of the restart.
pub async fn run(
    context: Context,
    summary: watch::Receiver<Summary>,
    stopping: watch::Receiver<bool>,
) -> anyhow::Result<()> {
    let file = StateFile::new(&context.options.state_dir, "election.json");
    let state: Saved = file.load()?.unwrap_or_default();
    let (inputs, for_election) = watch::channel(None);
    let (from_election, outputs) =
        watch::channel(Outputs { claims: state.claims.clone(), peers: state.peers.clone(), ..Outputs::default() });
    let name = context.options.node_name.as_str().into();
    let mut election =
        std::pin::pin!(crate::on_thread("election", move || elect::run(name, for_election, from_election, stopping)));

    let (cluster, client) = (&context.cluster, &context.cluster.client);
    let only_key = Config::default().fields(&format!("metadata.name={HEARTBEAT_SECRET}"));
    let entries = |secret: Secret| secret.data.into_iter().flatten().map(|(name, value)| (name, value.0)).collect();
    let mut balancer = Balancer {
        pools: cluster.mirror(Api::all(client.clone()), Config::default(), |pool| marline_client::read_pool(&pool)),
        secret: cluster.mirror(Api::namespaced(client.clone(), NAMESPACE), only_key, entries),
        context,
        summary,
        inputs,
        outputs,
        boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        on_disk: state.clone(),
        state,
        file,
        guard: Lazy::default(),
        guarded: None,
        groups: Groups::default(),
    };
    let mut recheck = every(RECHECK);
    balancer.direct();
    loop {
        tokio::select! {
            result = &mut election => {
                balancer.follow();
                return result;
            }
            () = balancer.context.changed() => balancer.direct(),
            () = balancer.pools.changed() => balancer.direct(),
            () = balancer.secret.changed() => balancer.direct(),
            Ok(()) = balancer.summary.changed() => balancer.direct(),
            Ok(()) = balancer.outputs.changed() => {}
            () = balancer.guard.disturbed() => balancer.guarded = None,
            _ = recheck.tick() => {}
        }
        balancer.follow();
    }
}

fn keys(secrets: &Secrets) -> Option<Keys> {
    let strong = |key: &&Vec<u8>| key.len() >= MIN_KEY_BYTES;
    Some(Keys::new(
        secrets.get(HEARTBEAT_SIGNING_KEY).filter(strong)?,
        secrets.values().filter(strong).map(Vec::as_slice),
    ))
}

impl Balancer {
    /// Tells the election what the cluster wants. What the watches cannot say yet stays as it was saved.
    fn direct(&mut self) {
        let summary = self.summary.borrow();
        if let (Some(view), Some(pools), true) = (self.context.view(), self.pools.get(), summary.synced) {
            let pools = Pools::new(pools.iter().map(|(name, pool)| (name.clone(), pool.clone())));
            self.state.plan = Some(Arc::new(balancer::plan(&view.settings, &view.nodes, &pools, &summary.balanced)));
            self.state.serving_boot = summary.serving.then(|| self.boot.clone());
        }
        if let Some(secrets) = self.secret.get().and_then(|all| all.values().find(|it| keys(it).is_some()).cloned()) {
            self.state.secrets = secrets;
        }
        if let (Some(keys), Some(plan)) = (keys(&self.state.secrets), self.state.plan.clone()) {
            let interfaces = self.context.interfaces();
            let own = plan.nodes.get(self.context.options.node_name.as_str());
            let links = own.map(|addresses| Link::all(&interfaces, addresses)).unwrap_or_default();
            let serving = self.state.serving_boot.as_ref() == Some(&self.boot);
            self.inputs.send_replace(Some(Inputs { keys, plan, interfaces, links, serving }));
        }
    }

    /// Acts on what the election has decided.
    fn follow(&mut self) {
        let outputs = self.outputs.borrow().clone();
        for address in outputs.claims.keys().filter(|it| !self.state.claims.contains_key(it)) {
            tracing::info!("LoadBalancer: this node now holds {address}");
        }
        for address in self.state.claims.keys().filter(|it| !outputs.claims.contains_key(it)) {
            tracing::info!("LoadBalancer: this node no longer holds {address}");
        }
        (self.state.claims, self.state.peers) = (outputs.claims.clone(), outputs.peers.clone());
        let held: Vec<_> = outputs.claims.keys().copied().collect();
        self.context.report.held(held.clone());
        let outcome = match self.apply(held) {
            Err(failure) => Some(Err(failure)),
            Ok(()) => self
                .context
                .view()
                .filter(|_| self.secret.get().is_some())
                .and_then(|view| self.verdict(&view, &outputs)),
        };
        outcome.into_iter().for_each(|outcome| self.context.report.part(Part::LoadBalancer, outcome));
    }

    fn apply(&mut self, held: Vec<IpAddr>) -> Result<(), Failure> {
        let Some(inputs) = self.inputs.borrow().clone() else { return Ok(()) };
        if self.guarded.take().is_none_or(|guarded| guarded != held) {
            if held.is_empty() {
                self.guard.remove()?
            } else {
                self.guard.get()?.sync(&held)?
            };
        }
        self.guarded = Some(held);

        // Every node listens for every address, since it may have to take it or answer for its holder at once.
        let (record, mut groups) = (Record { links: inputs.links.clone(), ..Record::default() }, BTreeSet::new());
        for &address in inputs.plan.addresses.keys() {
            let IpAddr::V6(v6) = address else { continue };
            groups.extend(
                record
                    .links_for(address)
                    .filter_map(|link| Some((inputs.index(&link.name)?, solicited_node_group(v6)))),
            );
        }
        self.groups.sync(&groups)?;

        if self.state != self.on_disk {
            self.file.save(&self.state)?;
            self.on_disk = self.state.clone();
        }
        Ok(())
    }

    /// `None` while the election is starting.
    fn verdict(&self, view: &View, outputs: &Outputs) -> Option<Result<Verdict, Failure>> {
        let excluded =
            || view.node.excluded.then(|| Verdict::bad("Excluded", format!("The Node has the label {EXCLUDE_LABEL}")));
        if let Some(off) = view.off(Part::LoadBalancer, None).or_else(excluded) {
            return Some(Ok(off));
        }
        if keys(&self.state.secrets).is_none() {
            let message = format!(
                "Secret {NAMESPACE}/{HEARTBEAT_SECRET} has no entry {HEARTBEAT_SIGNING_KEY:?} of at least {MIN_KEY_BYTES} bytes. \
                 `marline controller` creates the Secret; check that it runs"
            );
            return Some(Ok(Verdict::bad("NoHeartbeatKey", message)));
        }
        if let Some(failure) = &outputs.failure {
            return Some(Err(Failure(failure.clone())));
        }
        let mut message = format!("No heartbeats from {}", listed(outputs.silent.iter().take(5)));
        match &outputs.refused {
            Some((from, why)) => message += &format!("; a datagram from {from} was refused because {why}"),
            None => message += &format!("; if they are up, check their agents and UDP port {HEARTBEAT_PORT}"),
        }
        let peers = self.state.plan.as_ref().map_or(0, |plan| plan.nodes.len().saturating_sub(1));
        if peers > 0 && outputs.silent.len() == peers && !outputs.claims.is_empty() {
            return Some(Ok(Verdict::bad(
                "Isolated",
                format!("{message}. If they are up, they hold this node's addresses too"),
            )));
        }
        outputs.settled.then(|| match outputs.silent[..] {
            [] => Ok(Verdict::good("Running", "This node takes part in the election of addresses")),
            _ => Ok(Verdict::good("Degraded", message)),
        })
    }
}
