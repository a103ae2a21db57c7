//! When a held address is announced.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

/// When an address is announced, counted from the first time, in milliseconds.
const TIMES: [u64; 6] = [0, 100, 300, 1000, 2000, 5000];
/// How many of those a node makes while it hears no peer. If it is the one that is cut off, a later one could come
/// just after its return, and draw traffic from the true holder.
const WHILE_ALONE: usize = 3;

/// When each address's announcements begin, and how many were made.
#[derive(Debug, Default)]
pub(super) struct Announcer(BTreeMap<IpAddr, (Duration, usize)>);

impl Announcer {
    pub fn start<'a>(&mut self, at: Duration, addresses: impl IntoIterator<Item = &'a IpAddr>) {
        self.0.extend(addresses.into_iter().map(|address| (*address, (at, 0))));
    }

    /// Starts anew unless announcements are under way, which bounds a quarrel with another program.
    pub fn defend(&mut self, at: Duration, address: IpAddr) {
        self.0.entry(address).or_insert((at, 0));
    }

    /// The addresses to announce now. Those that are not `held` are forgotten.
    pub fn due(&mut self, now: Duration, alone: bool, held: impl Fn(&IpAddr) -> bool) -> Vec<IpAddr> {
        let (times, mut due) = (if alone { &TIMES[..WHILE_ALONE] } else { &TIMES }, Vec::new());
        self.0.retain(|address, (began, made)| {
            let next = times.get(*made).filter(|_| held(address));
            if next.is_some_and(|after| now >= *began + Duration::from_millis(*after)) {
                due.push(*address);
                *made += 1;
            }
            next.is_some() && *made < times.len()
        });
        due
    }
}
