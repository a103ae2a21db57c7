//! The pod network on this node.

mod attachments;

use std::time::Duration;

use anyhow::Context as _;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use marline_api::condition::Verdict;
use marline_kernel::nft::Lazy;
use marline_kernel::pods::{Masquerade, Tunnel};
use marline_kernel::route::Netlink;
use marline_kernel::sysctl;
use marline_model::listed;
use marline_model::net::Family;
use marline_model::parts::Part;
use marline_model::pods::Overlay;

use self::attachments::{Attachments, Offer};
use crate::cni::install;
use crate::cni::protocol::{self, Incoming};
use crate::context::{Context, View, every};
use crate::report::Failure;

/// How often files are checked and a failed step is tried again.
const RECHECK: Duration = Duration::from_secs(1);

struct Pods {
    context: Context,
    netlink: Netlink,
    attachments: Attachments,
    tunnel: Tunnel,
    masquerade: Lazy<Masquerade>,
    /// What the kernel is known to hold.
    applied: Applied,
    plugin_is_current: bool,
}

#[derive(PartialEq)]
enum Applied {
    Unknown,
    Nothing,
    Overlay(Overlay),
}

pub async fn run(context: Context) -> anyhow::Result<()> {
    let netlink = Netlink::open()?;
    let attachments = Attachments::load(&context.options, &netlink).await?;
    let run_dir = context.options.run_dir.clone();
    let listener = protocol::listen(&run_dir).with_context(|| format!("cannot listen in {}", run_dir.display()))?;
    let mut pods = Pods {
        context,
        netlink,
        attachments,
        tunnel: Tunnel::default(),
        masquerade: Lazy::default(),
        applied: Applied::Unknown,
        plugin_is_current: false,
    };
    let (mut reading, mut recheck) = (FuturesUnordered::new(), every(RECHECK));
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => {
                reading.push(Incoming::read(stream));
                continue;
            }
            Some(incoming) = reading.next() => {
                if let Some(incoming) = incoming {
                    pods.attachments.serve(&pods.netlink, incoming).await;
                }
                continue;
            }
            () = pods.masquerade.disturbed() => pods.applied = Applied::Unknown,
            () = pods.context.tunnel_disturbed.clone().notified_owned() => {
                // One removal is reported many times over.
                tokio::time::sleep(Duration::from_millis(20)).await;
                pods.tunnel.forget();
                pods.applied = Applied::Unknown;
            }
            () = pods.context.changed() => {}
            _ = recheck.tick() => pods.attachments.read_notes(&pods.netlink).await,
        }
        if let Some(view) = pods.context.view() {
            let outcome = pods.converge(&view).await;
            if let Err(Failure(verdict)) | Ok(verdict @ Verdict { ok: false, .. }) = &outcome {
                pods.attachments.offer = Err(verdict.message.clone());
            }
            pods.context.report.part(Part::PodNetwork, outcome);
        }
    }
}

impl Pods {
    async fn converge(&mut self, view: &View) -> Result<Verdict, Failure> {
        let options = self.context.options.clone();
        let rival = install::rival(&options).filter(|_| self.attachments.is_empty());
        let rival = rival.map(|path| format!("Another pod network is configured in {}", path.display()));
        let plan = Overlay::plan(&options.node_name, &view.nodes, &self.context.interfaces());

        if let Some(off) = view.off(Part::PodNetwork, rival.as_deref()) {
            install::withdraw_configuration(&options)?;
            // Pods that are still here keep their network.
            match plan {
                _ if self.attachments.is_empty() => self.remove().await?,
                Ok(overlay) => _ = self.apply(view, &overlay).await?,
                Err(_) => {}
            }
            return Ok(off);
        }

        let overlay = plan.map_err(Failure)?;
        let problems = [self.apply(view, &overlay).await?, overlay.problems.clone()].concat();
        if !self.plugin_is_current || !install::has_plugin(&options) {
            install::plugin(&options)?;
            self.plugin_is_current = true;
        }
        self.attachments.offer = Ok(Offer {
            ranges: overlay.local.ranges.clone(),
            mtu: overlay.mtu,
            node_ipv6: view.node.address(Family::V6),
        });
        install::configuration(&options)?;
        let summary = format!("Pods get addresses from {}, with MTU {}", listed(&overlay.local.ranges), overlay.mtu);
        Ok(match &problems[..] {
            [] => Verdict::good("Running", summary),
            problems => Verdict::good(
                "Degraded",
                format!("{summary}. Some cannot be reached: {}", listed(problems.iter().take(5))),
            ),
        })
    }

    /// Returns what the kernel refused for single peers and pods, which stops nothing else.
    async fn apply(&mut self, view: &View, overlay: &Overlay) -> marline_kernel::Result<Vec<String>> {
        for range in &overlay.local.ranges {
            sysctl::enable_forwarding(Family::of(range.addr()))?;
        }
        if matches!(&self.applied, Applied::Overlay(applied) if applied == overlay) {
            return Ok(Vec::new());
        }
        let disturbed = std::mem::replace(&mut self.applied, Applied::Unknown) == Applied::Unknown;
        self.masquerade.get()?.sync(overlay)?;
        let mut results = self.tunnel.apply(&self.netlink, overlay).await?;
        if disturbed {
            results.extend(self.attachments.mend(&self.netlink, view.node.address(Family::V6)).await?);
        }
        let refusals: Vec<_> =
            results.into_iter().filter_map(Result::err).map(|error| format!("Marline {error}")).collect();
        if refusals.is_empty() {
            self.applied = Applied::Overlay(overlay.clone());
        }
        Ok(refusals)
    }

    async fn remove(&mut self) -> marline_kernel::Result<()> {
        if self.applied != Applied::Nothing {
            self.tunnel.remove(&self.netlink).await?;
            self.masquerade.remove()?;
            self.applied = Applied::Nothing;
        }
        Ok(())
    }
}
