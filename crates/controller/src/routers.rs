//! Routers' passwords and status, and the Events on MetalLB's objects.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{ObjectMeta, Patch, PatchParams};
use marline_api::BgpRouter;
use marline_api::names::{BGP_METALLB_KEY, BGP_SECRET, NAMESPACE};
use marline_client::Cluster;
use marline_model::Name;
use marline_model::balancer::Note;
use marline_model::bgp::{Handover, Password, PasswordSource, password_key, standing};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::events::Events;
use crate::stored::Stored;
use crate::watches::{View, Watches};
use crate::writer::Writer;

/// The least time between two rounds, in which sessions that are starting can finish.
const PAUSE: Duration = Duration::from_millis(500);
/// The controller may only get Secrets by name, so it looks for changes this often.
const REREAD: Duration = Duration::from_secs(10);
/// The API server forgets an Event after an hour.
const REPEAT: Duration = Duration::from_secs(50 * 60);

/// A password, or why there is none.
type Reading = Result<Vec<u8>, String>;

/// Each router's password, with where and when it was read.
#[derive(Default)]
struct Passwords(BTreeMap<Name, (PasswordSource, Instant, Reading)>);

impl Passwords {
    async fn refresh(&mut self, cluster: &Cluster, view: &View) {
        let mut old = std::mem::take(&mut self.0);
        for (name, router) in &view.configuration.routers {
            let Some(source) = router.as_ref().ok().and_then(|router| router.password.as_ref()) else { continue };
            if let Some(known) = old.remove(name).filter(|(known, when, _)| known == source && when.elapsed() < REREAD)
            {
                self.0.insert(name.clone(), known);
                continue;
            }
            let password = match source {
                PasswordSource::Plain(password) => Ok(password.0.clone()),
                PasswordSource::Secret(place) => crate::secrets::read(cluster, place, "password").await,
            };
            let too_long = || format!("The password is longer than {} bytes", Password::MAX_BYTES);
            let password =
                password.and_then(|it| if it.len() <= Password::MAX_BYTES { Ok(it) } else { Err(too_long()) });
            self.0.insert(name.clone(), (source.clone(), Instant::now(), password));
        }
    }

    /// A password that cannot be read stays as it was, and so do its sessions.
    fn handover(&self, view: &View, old: &Handover) -> Handover {
        let entry = |(name, (.., password)): (&Name, &(_, _, Reading))| {
            let key = password_key(name);
            Some((key.clone(), password.as_ref().ok().or(old.get(&key))?.clone()))
        };
        let free = view.off.is_none().then(|| (BGP_METALLB_KEY.to_owned(), b"free".to_vec()));
        self.0.iter().filter_map(entry).chain(free).collect()
    }
}

pub async fn run(cluster: &Cluster, mut watches: Watches, writer: &Writer<'_>, events: &Events) {
    let (mut stored, mut handover) = (Stored::watch::<BgpRouter>(cluster), marline_client::secret(cluster, BGP_SECRET));
    let (mut passwords, mut said) = (Passwords::default(), HashMap::new());
    loop {
        tokio::select! {
            () = watches.changed() => {}
            () = stored.changed() => {}
            () = handover.changed() => {}
            () = sleep(REREAD / 4) => {}
        }
        let (Some(view), Some(stored), Some(handover)) = (watches.view(), stored.get(), handover.get()) else {
            continue;
        };
        passwords.refresh(cluster, &view).await;
        let old = handover.values().next().cloned().unwrap_or_default();
        let new = passwords.handover(&view, &old);
        if new != old {
            hand_over(cluster, new).await;
        }

        let mut notes = view.configuration.notes.clone();
        for name in view.configuration.routers.keys() {
            let problem = passwords.0.get(name).and_then(|(.., password)| password.as_ref().err());
            let (verdict, nodes, established) =
                standing(view.cluster(), &view.reports, name, problem.map(String::as_str));
            if let Some(stored) = stored.get(name) {
                stored.report(writer, &verdict, json!({"nodes": nodes, "established": established}));
            } else if let Some(object) = view.configuration.borrowed_routers.get(name).filter(|_| !verdict.ok) {
                notes.push(Note { object: object.clone(), reason: verdict.reason, message: verdict.message });
            }
        }
        // While MetalLB runs, its objects are its own business.
        let mut before: HashMap<_, Instant> = std::mem::take(&mut said);
        for note in notes.into_iter().filter(|_| view.off.is_none()) {
            let key = (note.object.uid.clone(), note.message.clone());
            let when = before.remove(&key).filter(|when| when.elapsed() < REPEAT).unwrap_or_else(|| {
                events.publish(&note.object, "Validate", false, note.reason, &note.message);
                Instant::now()
            });
            said.insert(key, when);
        }
        sleep(PAUSE).await;
    }
}

async fn hand_over(cluster: &Cluster, entries: Handover) {
    let secret = Secret {
        metadata: ObjectMeta { name: Some(BGP_SECRET.into()), ..ObjectMeta::default() },
        data: Some(entries.into_iter().map(|(key, value)| (key, ByteString(value))).collect()),
        ..Secret::default()
    };
    let api = Api::<Secret>::namespaced(cluster.client.clone(), NAMESPACE);
    if let Err(error) =
        api.patch(BGP_SECRET, &PatchParams::apply("marline-controller").force(), &Patch::Apply(secret)).await
    {
        cluster.complain(&format!("write Secret {NAMESPACE}/{BGP_SECRET}"), &error);
    }
}
