//! Floating IPs, which a provider must be told to send to their holders.

mod hetzner;
mod provider;
mod steer;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use marline_api::Hetzner;
use marline_api::condition::Verdict;
use marline_client::Cluster;
use marline_model::Name;
use marline_model::balancer::{Balanced, IGNORE_LABEL, Source, Standings};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

use self::provider::Provider;
use self::steer::{Findings, Holder, Steering, Wishes};
use crate::leader::Candidate;
use crate::watches::View;

/// How often a token is read again.
const REREAD: Duration = Duration::from_secs(5);
/// The least time between two rounds.
const PAUSE: Duration = Duration::from_millis(20);

struct Helm {
    settings: Hetzner,
    wishes: watch::Sender<Wishes>,
    findings: watch::Receiver<Findings>,
}

/// Steers the floating IPs of all pools, while [`Self::changed`] is awaited.
pub struct Fleet<'a> {
    cluster: &'a Cluster,
    candidate: &'a Candidate,
    helms: BTreeMap<Name, Helm>,
    tasks: FuturesUnordered<LocalBoxFuture<'a, ()>>,
    news: Arc<Notify>,
}

impl<'a> Fleet<'a> {
    pub fn new(cluster: &'a Cluster, candidate: &'a Candidate) -> Self {
        Self { cluster, candidate, helms: BTreeMap::new(), tasks: FuturesUnordered::new(), news: Arc::default() }
    }

    /// A floating IP that nobody holds stays where it is.
    pub fn direct(&mut self, view: &View, services: &BTreeMap<Name, Balanced>, standings: &Standings) {
        let (pools, mut old) = (&view.configuration.pools, std::mem::take(&mut self.helms));
        for (name, pool) in pools.iter().filter(|_| view.off.is_none()) {
            let Source::Hetzner(settings) = &pool.source else { continue };
            let steered = services.values().filter(|service| service.labels.get(IGNORE_LABEL) != Some("true"));
            let own = steered
                .flat_map(|it| &it.assignments)
                .filter(|it| pools.of(it).is_some_and(|(other, _)| other == name));
            let wish = |address: IpAddr| {
                let node = standings.holder(address)?.clone();
                Some((pool.unit(address), Holder { provider_id: view.nodes.get(&node)?.provider_id.clone(), node }))
            };
            let wishes = own.filter_map(|it| wish(it.address)).collect();
            let helm =
                old.remove(name).filter(|helm| helm.settings == *settings).unwrap_or_else(|| self.start(settings));
            helm.wishes.send_if_modified(|old| std::mem::replace(old, wishes) != *old);
            self.helms.insert(name.clone(), helm);
        }
    }

    fn start(&mut self, settings: &Hetzner) -> Helm {
        let ((wishes, wished), (found, findings)) =
            (watch::channel(Wishes::new()), watch::channel(Findings::default()));
        let (cluster, candidate, own, news) = (self.cluster, self.candidate, settings.clone(), self.news.clone());
        let task = async move {
            let report = |new: Findings| {
                if found.send_if_modified(|old| std::mem::replace(old, new) != *old) {
                    news.notify_one();
                }
            };
            tokio::select! {
                () = steer(cluster, candidate, &own, wished, report) => {}
                () = found.closed() => {}
            }
        };
        self.tasks.push(task.boxed_local());
        Helm { settings: settings.clone(), wishes, findings }
    }

    /// Waits until the findings have changed. Dropping the future loses nothing.
    pub async fn changed(&mut self) {
        loop {
            tokio::select! {
                Some(()) = self.tasks.next() => {}
                () = self.news.notified() => return,
            }
        }
    }

    pub fn findings(&self, pool: &str) -> Option<watch::Ref<'_, Findings>> {
        Some(self.helms.get(pool)?.findings.borrow())
    }

    /// What keeps the provider from sending `address` to its holder, if anything does.
    pub fn trouble(&self, view: &View, pool: &str, address: IpAddr) -> Option<Verdict> {
        let (helm, unit) = (self.helms.get(pool)?, view.configuration.pools.get(pool)?.1.unit(address));
        let (findings, holder) = (helm.findings.borrow(), helm.wishes.borrow().get(&unit)?.clone());
        match findings.wishes.get(&unit) {
            Some((steered_to, obstacle)) if *steered_to == holder => obstacle.clone(),
            _ => findings
                .trouble
                .clone()
                .or_else(|| Some(Verdict::bad("Moving", format!("{address} is on its way to {}", holder.node)))),
        }
    }
}

async fn steer(
    cluster: &Cluster,
    candidate: &Candidate,
    settings: &Hetzner,
    mut wishes: watch::Receiver<Wishes>,
    report: impl Fn(Findings),
) {
    let (started, mut steering, mut next) = (Instant::now(), Steering::default(), Duration::ZERO);
    let (mut token, mut provider, mut read_at) = (Vec::new(), None::<Arc<dyn Provider>>, started);
    loop {
        if Instant::now() >= read_at {
            read_at = Instant::now() + REREAD;
            let api = match crate::secrets::read(cluster, &settings.token_secret, "token").await {
                Ok(read) if read == token && provider.is_some() => None,
                Ok(read) => Some(hetzner::Api::new(settings, &read).inspect(|_| token = read)),
                Err(why) => Some(Err(Verdict::bad("NoToken", why))),
            };
            match api {
                Some(Ok(api)) => {
                    (provider, steering, next) = (Some(Arc::new(api) as _), Steering::default(), Duration::ZERO)
                }
                // The last token goes on working.
                Some(Err(verdict)) if provider.is_none() => {
                    report(Findings { trouble: Some(verdict), ..Findings::default() })
                }
                _ => {}
            }
        }
        // A controller that is cut off, or was frozen, may have old wishes.
        let due = started.elapsed() >= next || wishes.has_changed().unwrap_or(false);
        if let Some(provider) = provider.clone().filter(|_| due && candidate.is_in_touch()) {
            let (wishes, now) = (wishes.borrow_and_update().clone(), started.elapsed());
            let round = tokio::task::spawn_blocking(move || (steering.round(&*provider, &wishes, now), steering));
            let Ok(((findings, again), state)) = round.await else { return };
            (steering, next) = (state, again);
            report(findings);
        }
        sleep(PAUSE).await;
        let mut peek = wishes.clone();
        tokio::select! {
            Ok(()) = peek.changed(), if provider.is_some() => {}
            () = sleep_until(if provider.is_some() { read_at.min(started + next) } else { read_at }) => {}
        }
    }
}
