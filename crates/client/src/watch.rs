use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Resource};
use marline_model::Name;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::Cluster;

/// How long one watch request lasts. A server that vanishes without a word is noticed soon after.
pub(crate) const SECONDS: u32 = 40;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, Eq)]
pub enum Change<T> {
    /// An object's new state, or with `None` its deletion.
    Set(Name, Option<T>),
    /// Every object has been reported.
    Synced,
}

/// Turns a watcher's events into changes. When a list is read again, its objects are reported as they come, and
/// those that it lacks only at its end, so nothing that exists is ever reported as deleted.
#[derive(Default)]
struct Tracker {
    /// The number of the last list that had each object.
    seen: HashMap<Name, u32>,
    list: u32,
}

impl Tracker {
    fn track<K: Resource, T>(&mut self, event: Event<K>, convert: impl Fn(K) -> T, out: &mut VecDeque<Change<T>>) {
        let name = |object: &K| {
            let name = object.meta().name.as_deref().unwrap_or_default();
            object
                .meta()
                .namespace
                .as_ref()
                .map_or_else(|| Name::from(name), |namespace| format!("{namespace}/{name}").into())
        };
        match event {
            Event::Init => self.list += 1,
            Event::InitApply(object) | Event::Apply(object) => {
                let entry = self.seen.entry(name(&object)).insert_entry(self.list);
                out.push_back(Change::Set(entry.key().clone(), Some(convert(object))));
            }
            Event::Delete(object) => {
                out.extend(self.seen.remove_entry(&name(&object)).map(|(name, _)| Change::Set(name, None)))
            }
            Event::InitDone => {
                out.extend(self.seen.extract_if(|_, list| *list != self.list).map(|(name, _)| Change::Set(name, None)));
                out.push_back(Change::Synced);
            }
        }
    }
}

/// Kinds that older API servers lack. Where one is missing, it has no objects, and is looked for now and then.
const NEWER_KINDS: [&str; 1] = ["servicecidrs"];
const LOOK_AGAIN: Duration = Duration::from_secs(60);

struct Watch<K, T> {
    cluster: Cluster,
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    convert: fn(K) -> T,
    tracker: Tracker,
    ready: VecDeque<Change<T>>,
    synced: bool,
    /// How long to wait before asking again.
    pause: Duration,
}

impl<K: Resource<DynamicType = ()>, T> Watch<K, T> {
    async fn next(&mut self) -> Option<Change<T>> {
        let (mut retry, mut failed) = (FIRST_RETRY, Instant::now());
        while self.ready.is_empty() {
            if !self.pause.is_zero() {
                tokio::time::sleep(std::mem::take(&mut self.pause).mul_f32(0.5 + fastrand::f32() / 2.0)).await;
            }
            let error = match self.events.next().await? {
                Ok(event) => {
                    if matches!(event, Event::InitDone) {
                        self.cluster.reached();
                        if std::mem::replace(&mut self.synced, true) {
                            tracing::info!("listed all {} again", K::plural(&()));
                        }
                    }
                    self.tracker.track(event, self.convert, &mut self.ready);
                    continue;
                }
                Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) => Some(error),
                // A watch that breaks or expires is routine. If the next attempt fails too, that is logged.
                Err(_) => None,
            };
            if NEWER_KINDS.contains(&&*K::plural(&())) && matches!(&error, Some(kube::Error::Api(it)) if it.code == 404)
            {
                self.tracker.track(Event::InitDone, self.convert, &mut self.ready);
                self.pause = LOOK_AGAIN;
                continue;
            }
            error.iter().for_each(|error| self.cluster.complain(&format!("watch {}", K::plural(&())), error));
            retry = if failed.elapsed() > 4 * LAST_RETRY { FIRST_RETRY } else { (retry * 2).min(LAST_RETRY) };
            (self.pause, failed) = (retry, Instant::now());
        }
        self.ready.pop_front()
    }
}

impl Cluster {
    /// Lists and watches objects for good, each in the compact form that `convert` makes of it.
    pub fn watch<K, T>(&self, api: Api<K>, config: Config, convert: fn(K) -> T) -> BoxStream<'static, Change<T>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Send + 'static,
    {
        let (events, (tracker, ready, pause)) =
            (watcher::watcher(api, config.timeout(SECONDS)).boxed(), Default::default());
        let watch = Watch { cluster: self.clone(), events, convert, tracker, ready, synced: false, pause };
        futures::stream::unfold(watch, |mut watch| async move { Some((watch.next().await?, watch)) }).boxed()
    }

    /// Keeps a copy of the watched objects, for as long as a clone of the result exists.
    pub fn mirror<K, T>(&self, api: Api<K>, config: Config, convert: fn(K) -> T) -> Mirror<T>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
        T: Clone + PartialEq + Send + Sync + 'static,
    {
        let (sender, receiver) = watch::channel(None::<Arc<BTreeMap<Name, T>>>);
        let mut changes = self.watch(api, config, convert);
        tokio::spawn(async move {
            let mut first = BTreeMap::new();
            let copy = async {
                while let Some(change) = changes.next().await {
                    sender.send_if_modified(|objects| match (objects.as_mut(), change) {
                        (None, Change::Synced) => objects.replace(Arc::new(std::mem::take(&mut first))).is_none(),
                        (None, Change::Set(name, object)) => {
                            set(&mut first, name, object);
                            false
                        }
                        (Some(objects), Change::Set(name, object)) if objects.get(&name) != object.as_ref() => {
                            set(Arc::make_mut(objects), name, object);
                            true
                        }
                        (Some(_), _) => false,
                    });
                }
            };
            futures::future::select(copy.boxed(), sender.closed().boxed()).await;
        });
        Mirror(receiver)
    }
}

fn set<T>(objects: &mut BTreeMap<Name, T>, name: Name, object: Option<T>) {
    match object {
        Some(object) => objects.insert(name, object),
        None => objects.remove(&name),
    };
}

/// A copy of some objects that keeps itself current. Each clone notices changes on its own.
#[derive(Clone)]
pub struct Mirror<T>(watch::Receiver<Option<Arc<BTreeMap<Name, T>>>>);

impl<T> Mirror<T> {
    /// `None` until the first list is complete.
    pub fn get(&self) -> Option<Arc<BTreeMap<Name, T>>> {
        self.0.borrow().clone()
    }

    /// Waits for a change since the last call. Dropping the future loses nothing.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Waits until the first list is complete.
    pub async fn synced(&mut self) -> Arc<BTreeMap<Name, T>> {
        loop {
            if let Some(objects) = self.get() {
                return objects;
            }
            self.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use kube::api::ObjectMeta;

    use super::*;

    #[test]
    fn a_new_list_deletes_only_what_it_lacks_and_only_at_its_end() {
        let node = |name: &str| Node {
            metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
            ..Node::default()
        };
        let (mut tracker, mut out) = (Tracker::default(), VecDeque::new());
        let first = [Event::Init, Event::InitApply(node("a")), Event::InitApply(node("b")), Event::InitDone];
        let broken_off = [Event::Init, Event::InitApply(node("b"))];
        let second = [Event::Init, Event::InitApply(node("a")), Event::InitDone];
        first.into_iter().chain(broken_off).chain(second).for_each(|event| tracker.track(event, drop, &mut out));
        let set = |name: &str| Change::Set(name.into(), Some(()));
        assert_eq!(
            out,
            [set("a"), set("b"), Change::Synced, set("b"), set("a"), Change::Set("b".into(), None), Change::Synced]
        );
    }
}
