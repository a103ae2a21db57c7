//! Leader election through a Lease. Expiry is judged on each controller's own clock, from when it saw the Lease
//! change, so clocks need not agree.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::PostParams;
use marline_api::names::{CONTROLLER_LEASE, NAMESPACE};
use marline_client::Cluster;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long others wait for a renewal.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader works without one. The difference lets its last writes land before another starts.
const VALID_FOR: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);
/// After how long without a renewal the others do the work that cannot wait.
const OVERDUE: Duration = Duration::from_secs(2);

pub struct Candidate {
    cluster: Cluster,
    api: Api<Lease>,
    identity: String,
    /// The Lease's last resourceVersion, and when it was first seen.
    observed: RefCell<(Option<String>, Instant)>,
    valid_until: Cell<Instant>,
    in_contact: Arc<AtomicBool>,
    /// When the API server last answered, and from when on the watches will have recovered from its last silence.
    touched: Cell<Option<(Instant, Instant)>>,
}

impl Candidate {
    pub fn new(cluster: &Cluster) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self {
            cluster: cluster.clone(),
            api: Api::namespaced(cluster.client.clone(), NAMESPACE),
            identity: format!("{}_{:08x}", host.display(), fastrand::u32(..)),
            observed: RefCell::new((None, Instant::now())),
            valid_until: Cell::new(Instant::now()),
            in_contact: Arc::default(),
            touched: Cell::new(None),
        }
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// A controller is ready when it could lead.
    pub fn readiness(&self) -> impl Fn() -> Result<(), String> + use<> {
        let in_contact = self.in_contact.clone();
        move || in_contact.load(Ordering::Relaxed).then_some(()).ok_or_else(|| "cannot read the Lease".to_owned())
    }

    /// To be asked right before each write that two leaders must not both make, since the process may have been
    /// frozen since it last looked.
    pub fn leads(&self) -> bool {
        Instant::now() < self.valid_until.get()
    }

    /// Whether the API server has answered lately, so that the watches are likely to be current.
    pub fn is_in_touch(&self) -> bool {
        self.touched
            .get()
            .is_some_and(|(touched, recovered)| touched.elapsed() < OVERDUE && Instant::now() >= recovered)
    }

    /// Tries to become the leader for as long as the present one is `overdue`, or is not.
    async fn campaign(&self, overdue: bool) {
        while !self.leads() && (self.is_in_touch() && self.observed.borrow().1.elapsed() >= OVERDUE) == overdue {
            if timeout(VALID_FOR, self.claim()).await.is_err() || !self.leads() {
                sleep(RETRY / 2).await;
            }
        }
    }

    /// Runs a new `work` for each term, and drops it at the term's end. Between terms, it runs a new `stand_in` whenever
    /// the leader is overdue. Never returns.
    pub async fn lead<F: Future<Output = ()>, G: Future<Output = ()>>(
        &self,
        work: impl Fn() -> F,
        stand_in: impl Fn() -> G,
    ) {
        loop {
            while !self.leads() {
                self.campaign(false).await;
                tokio::select! {
                    biased;
                    () = self.campaign(true) => {}
                    () = stand_in() => {}
                }
            }
            tracing::info!("Marline {} leads the controllers as {}", env!("CARGO_PKG_VERSION"), self.identity);
            let renew = async {
                let once = || async {
                    sleep(RETRY).await;
                    if self.leads() {
                        self.claim().await;
                    }
                };
                while self.leads() && timeout_at(self.valid_until.get(), once()).await.is_ok() {}
            };
            tokio::select! {
                () = renew => tracing::warn!("no longer leading: the Lease could not be renewed"),
                () = work() => {}
            }
        }
    }

    async fn claim(&self) {
        let started = Instant::now();
        let result = self.try_claim().await;
        self.in_contact.store(result.is_ok(), Ordering::Relaxed);
        match result {
            Ok(won) => {
                self.cluster.reached();
                // TCP waits for about as long as a silence has lasted before it sends again.
                let now = Instant::now();
                let (touched, recovered) = self.touched.get().unwrap_or((now, now));
                let silence = Some(now - touched).filter(|silence| *silence >= OVERDUE);
                self.touched.set(Some((now, silence.map_or(recovered, |silence| now + silence.min(VALID_FOR)))));
                self.valid_until.set(if won { started + VALID_FOR } else { started });
            }
            // Another controller wrote first.
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            Err(error) => self.cluster.complain(&format!("hold Lease {NAMESPACE}/{CONTROLLER_LEASE}"), &error),
        }
    }

    async fn try_claim(&self) -> kube::Result<bool> {
        let mut lease = self.api.get_opt(CONTROLLER_LEASE).await?.unwrap_or_default();
        let version = lease.metadata.resource_version.clone();
        if version.is_some() && self.observed.borrow().0 != version {
            self.observed.replace((version.clone(), Instant::now()));
        }
        // The holder of a Lease that was deleted may not know yet, and gets the time to create it again.
        let deleted = version.is_none() && self.observed.borrow().0.is_some() && !self.leads();
        let spec = lease.spec.get_or_insert_default();
        let now = Some(MicroTime(jiff::Timestamp::now()));
        let holder = spec.holder_identity.as_deref().unwrap_or_default();
        if holder != self.identity {
            if (deleted || !holder.is_empty()) && self.observed.borrow().1.elapsed() < DURATION {
                return Ok(false);
            }
            (spec.holder_identity, spec.acquire_time) = (Some(self.identity.clone()), now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(DURATION.as_secs() as i32));
        lease.metadata.name = Some(CONTROLLER_LEASE.into());
        match version {
            Some(_) => self.api.replace(CONTROLLER_LEASE, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }

    /// Lets another controller take over at once. The work must have been dropped.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.api.get(CONTROLLER_LEASE).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_deref() == Some(&self.identity) {
                self.api.replace(CONTROLLER_LEASE, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        if self.leads() {
            // If this fails, the Lease expires.
            _ = timeout(OVERDUE, release).await;
        }
    }
}
