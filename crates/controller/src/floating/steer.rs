//! Keeping one pool's floating IPs on the servers of their holders, with few requests.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use marline_api::condition::Verdict;
use marline_model::Name;

use super::provider::{Fault, FloatingIp, Id, Provider};

/// How old the list of floating IPs may be: at rest, while something is wrong, and when one of them is moved.
const AT_REST: Duration = Duration::from_secs(30);
const IN_TROUBLE: Duration = Duration::from_secs(10);
const BEFORE_MOVING: Duration = Duration::from_secs(2);
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// An action that takes longer is no longer waited for.
const ACTION_WITHIN: Duration = Duration::from_secs(60);
/// How many addresses are moved side by side.
const AT_ONCE: usize = 8;
/// An address moves at once this often within the window. Further moves wait longer and longer, up to a limit.
const FREE_MOVES: usize = 2;
const WINDOW: Duration = Duration::from_secs(60);
const MAX_DAMPING: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub node: Name,
    pub provider_id: Option<String>,
}

/// The holder of each floating IP that Services use, by its first address.
pub type Wishes = BTreeMap<IpAddr, Holder>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// The floating IPs, once they have been listed.
    pub found: Option<Vec<String>>,
    /// Why they cannot be listed, or that there are none.
    pub trouble: Option<Verdict>,
    /// For each wish, what keeps it from being met, if anything does.
    pub wishes: BTreeMap<IpAddr, (Holder, Option<Verdict>)>,
}

/// A step that has failed, and when to try it again.
#[derive(Clone)]
struct Setback {
    verdict: Verdict,
    wait: Duration,
    until: Duration,
}

impl Setback {
    fn after(last: Option<&Self>, fault: Fault, now: Duration) -> Self {
        let wait = last.map_or(FIRST_WAIT, |last| 2 * last.wait).min(fault.patience);
        Self { verdict: fault.verdict, wait, until: now + wait }
    }
}

#[derive(Default)]
struct Address {
    /// The action under way, and when it began.
    action: Option<(Id, Duration)>,
    setback: Option<(Holder, Setback)>,
    /// When it came to each of its last servers.
    moves: VecDeque<Duration>,
}

impl Address {
    fn damped_until(&self) -> Duration {
        let excess = self.moves.len().checked_sub(FREE_MOVES).zip(self.moves.back());
        excess.map_or(Duration::ZERO, |(excess, last)| *last + Duration::from_secs(4 << excess.min(8)).min(MAX_DAMPING))
    }
}

#[derive(Default)]
pub struct Steering {
    ips: Option<BTreeMap<IpAddr, FloatingIp>>,
    /// When they were listed, unless an action has ended since.
    listed: Option<Duration>,
    setback: Option<Setback>,
    servers: BTreeMap<Holder, Result<Id, Setback>>,
    addresses: BTreeMap<IpAddr, Address>,
    poll_at: Duration,
}

impl Steering {
    /// Does what is due. Returns how things stand, and when to come again if the wishes stay the same.
    pub fn round(&mut self, provider: &dyn Provider, wishes: &Wishes, now: Duration) -> (Findings, Duration) {
        self.servers.retain(|holder, _| wishes.values().any(|it| it == holder));
        for (unit, address) in &mut self.addresses {
            address.setback.take_if(|(holder, _)| wishes.get(unit) != Some(holder));
            address.moves.retain(|when| now < *when + WINDOW);
        }
        if self.setback.as_ref().is_none_or(|it| now >= it.until) {
            let result = self.poll(provider, now).and_then(|()| self.look(provider, wishes, now));
            self.setback = result.err().map(|fault| Setback::after(self.setback.as_ref(), fault, now));
        }
        if self.setback.is_none() {
            self.assign(provider, wishes, now);
        }
        let wishes: BTreeMap<_, _> =
            wishes.iter().map(|(unit, holder)| (*unit, (holder.clone(), self.obstacle(*unit, holder, now)))).collect();
        let obstacles = wishes.values().filter_map(|(_, obstacle)| obstacle.as_ref());
        let polling = self.addresses.values().any(|it| it.action.is_some()).then_some(self.poll_at);
        let next = obstacles.map(|(_, until)| *until).chain(polling).fold(self.relist_at(AT_REST), Duration::min);
        let none =
            || Verdict::bad("NoFloatingIPs", "The project has no floating IP that matches spec.hetzner.labelSelector");
        let findings = Findings {
            found: self
                .ips
                .as_ref()
                .map(|ips| ips.values().map(|it| it.prefix.to_string().trim_end_matches("/32").into()).collect()),
            trouble: self
                .setback
                .as_ref()
                .map(|it| it.verdict.clone())
                .or_else(|| self.ips.as_ref()?.is_empty().then(none)),
            wishes: wishes
                .into_iter()
                .map(|(unit, (holder, obstacle))| (unit, (holder, obstacle.map(|(verdict, _)| verdict))))
                .collect(),
        };
        (findings, self.setback.as_ref().map_or(next, |it| it.until))
    }

    fn relist_at(&self, age: Duration) -> Duration {
        let age = if self.ips.as_ref().is_some_and(BTreeMap::is_empty) { age.min(IN_TROUBLE) } else { age };
        self.listed.map_or(Duration::ZERO, |listed| listed + age)
    }

    /// What keeps a floating IP from being on its holder's server, and when to look at it again.
    fn obstacle(&self, unit: IpAddr, holder: &Holder, now: Duration) -> Option<(Verdict, Duration)> {
        let (node, address) = (&holder.node, self.addresses.get(&unit));
        let held_up = |it: &Setback| Some((it.verdict.clone(), it.until));
        let Some(ip) = self.ips.as_ref().and_then(|ips| ips.get(&unit)) else {
            let missing = format!("{unit} is no floating IP of the project, or does not match the pool's selector");
            return self.setback.as_ref().map_or_else(
                || Some((Verdict::bad("FloatingIPNotFound", missing), self.relist_at(IN_TROUBLE))),
                held_up,
            );
        };
        let moving = |until| {
            Some((Verdict::bad("Moving", format!("{} is on its way to the server of {node}", ip.prefix)), until))
        };
        match (self.servers.get(holder), address) {
            (_, Some(Address { action: Some(_), .. })) => moving(self.poll_at),
            (Some(Ok(server)), _) if ip.server == Some(*server) => ip.blocked.then(|| {
                (
                    Verdict::bad("FloatingIPBlocked", format!("Hetzner has blocked {}", ip.prefix)),
                    self.relist_at(AT_REST),
                )
            }),
            _ if self.setback.is_some() => self.setback.as_ref().and_then(held_up),
            (Some(Err(setback)), _) | (_, Some(Address { setback: Some((_, setback)), .. })) => held_up(setback),
            (_, Some(address)) if ip.server.is_some() && now < address.damped_until() => {
                let message =
                    format!("{} has moved often in the last minute, and waits before it moves to {node}", ip.prefix);
                Some((Verdict::bad("Damped", message), address.damped_until()))
            }
            _ => moving(now),
        }
    }

    fn poll(&mut self, provider: &dyn Provider, now: Duration) -> Result<(), Fault> {
        let (ids, began): (Vec<_>, Vec<_>) = self.addresses.values().filter_map(|it| it.action).unzip();
        let Some(latest) = began.into_iter().max().filter(|_| now >= self.poll_at) else { return Ok(()) };
        // Twice a second would be twice what the rate limit gains.
        self.poll_at = now + (now.saturating_sub(latest) / 2).clamp(FIRST_WAIT, BEFORE_MOVING);
        let outcomes = provider.outcomes(&ids)?;
        for address in self.addresses.values_mut() {
            let Some((id, began)) = address.action else { continue };
            let outcome = outcomes.iter().find(|(other, _)| *other == id).map(|(_, outcome)| outcome.clone());
            if outcome.is_some() || now >= began + ACTION_WITHIN {
                (address.action, self.listed) = (None, None);
            }
            if let (Some(Err(fault)), Some((_, setback))) = (outcome, &mut address.setback) {
                *setback = Setback::after(Some(setback), fault, now);
            }
        }
        Ok(())
    }

    /// Finds the holders' servers, and lists the floating IPs if that is due.
    fn look(&mut self, provider: &dyn Provider, wishes: &Wishes, now: Duration) -> Result<(), Fault> {
        for holder in wishes.values() {
            let last = self.servers.get(holder).map(|known| known.as_ref().err());
            if last.is_none_or(|setback| setback.is_some_and(|it| now >= it.until)) {
                let server = provider.server(&holder.node, holder.provider_id.as_deref());
                let server = server.map_err(|fault| Setback::after(last.flatten(), fault, now));
                self.servers.insert(holder.clone(), server);
            }
        }
        let missing = wishes.keys().any(|unit| self.ips.as_ref().is_none_or(|ips| !ips.contains_key(unit)));
        let age = if self.movable(wishes, now).next().is_some() {
            BEFORE_MOVING
        } else if missing {
            IN_TROUBLE
        } else {
            AT_REST
        };
        if now < self.relist_at(age) {
            return Ok(());
        }
        let ips: BTreeMap<_, _> = provider.floating_ips()?.into_iter().map(|ip| (ip.prefix.network(), ip)).collect();
        self.addresses.retain(|unit, _| ips.contains_key(unit));
        for (unit, address) in &mut self.addresses {
            let (server, before) =
                (ips.get(unit).and_then(|ip| ip.server), self.ips.as_ref().and_then(|ips| ips.get(unit)?.server));
            if server.is_some() && server != before {
                address.moves.push_back(now);
                address.setback = None;
            }
        }
        (self.ips, self.listed) = (Some(ips), Some(now));
        Ok(())
    }

    /// The floating IPs to move now, each with its id and its server's.
    fn movable<'a>(&'a self, wishes: &'a Wishes, now: Duration) -> impl Iterator<Item = (IpAddr, &'a Holder, Id, Id)> {
        wishes.iter().filter_map(move |(unit, holder)| {
            let (ip, server) = (self.ips.as_ref()?.get(unit)?, *self.servers.get(holder)?.as_ref().ok()?);
            let waits = |it: &Address| {
                it.action.is_some()
                    || it.setback.as_ref().is_some_and(|(_, it)| now < it.until)
                    || (ip.server.is_some() && now < it.damped_until())
            };
            (ip.server != Some(server) && !self.addresses.get(unit).is_some_and(waits))
                .then_some((*unit, holder, ip.id, server))
        })
    }

    fn assign(&mut self, provider: &dyn Provider, wishes: &Wishes, now: Duration) {
        let results: Vec<_> = std::thread::scope(|scope| {
            let start = |(unit, holder, ip, server): (_, &Holder, _, _)| {
                (unit, holder.clone(), scope.spawn(move || provider.assign(ip, server)))
            };
            let threads: Vec<_> = self.movable(wishes, now).take(AT_ONCE).map(start).collect();
            threads.into_iter().filter_map(|(unit, holder, thread)| Some((unit, holder, thread.join().ok()?))).collect()
        });
        // The more addresses fail, the longer each waits, or a read-only token would use up the project's requests.
        let crowd = (self.addresses.values().filter(|it| it.setback.is_some()).count() as u32 / 2).max(1);
        for (unit, holder, result) in results {
            let address = self.addresses.entry(unit).or_default();
            // An action that succeeds and moves nothing must not be repeated without a pause either.
            let idle = || Fault {
                verdict: Verdict::bad("Moving", format!("{unit} has not reached the server of {} yet", holder.node)),
                patience: IN_TROUBLE,
            };
            if let Ok(action) = result {
                (address.action, self.poll_at) = (Some((action, now)), now + FIRST_WAIT);
            } else if result.as_ref().is_err_and(|fault| fault.verdict.reason == "ServerNotFound") {
                // A server of the same name may have replaced it.
                self.servers.remove(&holder);
            }
            let fault = result.err().unwrap_or_else(idle);
            let setback = Setback::after(
                address.setback.as_ref().map(|(_, it)| it),
                Fault { patience: crowd * fault.patience, ..fault },
                now,
            );
            address.setback = Some((holder, setback));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::super::provider::Outcomes;
    use super::*;

    const UNIT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    /// One floating IP, whose actions succeed at once unless it is stuck.
    #[derive(Default)]
    struct Cloud {
        stuck: bool,
        /// Its server, the count of requests, and that of moves.
        state: Mutex<(Option<Id>, usize, usize)>,
    }

    impl Cloud {
        fn request(&self) -> std::sync::MutexGuard<'_, (Option<Id>, usize, usize)> {
            let mut state = self.state.lock().unwrap();
            state.1 += 1;
            state
        }
    }

    impl Provider for Cloud {
        fn floating_ips(&self) -> Result<Vec<FloatingIp>, Fault> {
            Ok(vec![FloatingIp { id: 1, prefix: UNIT.into(), server: self.request().0, blocked: false }])
        }

        fn server(&self, node: &str, _: Option<&str>) -> Result<Id, Fault> {
            Ok(node.parse().unwrap())
        }

        fn assign(&self, _: Id, server: Id) -> Result<Id, Fault> {
            let mut state = self.request();
            if !self.stuck {
                (state.0, state.2) = (Some(server), state.2 + 1);
            }
            Ok(7)
        }

        fn outcomes(&self, _: &[Id]) -> Result<Outcomes, Fault> {
            drop(self.request());
            Ok(vec![(7, Ok(()))])
        }
    }

    /// Runs for ten minutes in which `holder` gives each second's server, and returns the cloud's state.
    fn run(cloud: Cloud, holder: fn(u64) -> u64) -> (Option<Id>, usize, usize) {
        let (mut steering, mut next, mut last) = (Steering::default(), Duration::ZERO, 0);
        for now in (0..600_000).step_by(50).map(Duration::from_millis) {
            let server = holder(now.as_secs());
            if std::mem::replace(&mut last, server) != server || now >= next {
                let wishes = [(UNIT, Holder { node: server.to_string().into(), provider_id: None })].into();
                next = steering.round(&cloud, &wishes, now).1;
            }
        }
        cloud.state.into_inner().unwrap()
    }

    #[test]
    fn at_rest_it_asks_twice_a_minute() {
        assert_eq!(run(Cloud::default(), |_| 1), (Some(1), 23, 1));
    }

    #[test]
    fn a_flapping_holder_is_followed_a_few_times_a_minute_and_in_the_end() {
        let (server, requests, moves) = run(Cloud::default(), |second| if second < 560 { 1 + second % 2 } else { 3 });
        assert!(
            server == Some(3) && (20..=50).contains(&moves) && requests < 250,
            "{moves} moves, {requests} requests"
        );
    }

    #[test]
    fn actions_that_change_nothing_do_not_use_up_the_rate_limit() {
        let (_, requests, _) = run(Cloud { stuck: true, ..Cloud::default() }, |_| 1);
        assert!((60..300).contains(&requests), "{requests}");
    }
}
