//! Bidirectional Forwarding Detection (RFC 5880) in asynchronous mode, without echo or authentication.

use std::time::Duration;

use marline_model::bgp::Bfd;

use crate::reader::Reader;

/// The UDP ports for one hop (RFC 5881) and for several (RFC 5883).
pub const PORT: u16 = 3784;
pub const MULTIHOP_PORT: u16 = 4784;

const VERSION: u8 = 1;
const LENGTH: u8 = 24;
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
const AUTHENTICATED: u8 = 0x04;
const DEMAND: u8 = 0x02;
const MULTIPOINT: u8 = 0x01;
/// The least time between packets while a session is not up (section 6.8.3).
const SLOW: Duration = Duration::from_secs(1);
/// How long a session that may have been paused waits for the router to say so.
const LISTEN: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    AdminDown,
    Down,
    Init,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Diagnostic {
    None = 0,
    Expired = 1,
    NeighbourDown = 3,
    AdminDown = 7,
}

/// A received packet that has passed the checks of section 6.8.6 that need no session.
#[derive(Clone, Copy, Debug)]
struct Packet {
    state: State,
    flags: u8,
    multiplier: u8,
    mine: u32,
    yours: u32,
    transmit: Duration,
    receive: Duration,
}

impl Packet {
    fn parse(datagram: &[u8]) -> Option<Self> {
        let mut reader = Reader(datagram);
        let [version, flags, multiplier, length] = reader.array()?;
        let state = [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)];
        let (mine, yours) = (reader.u32()?, reader.u32()?);
        let [transmit, receive] = [reader.u32()?, reader.u32()?].map(|micros| Duration::from_micros(micros.into()));
        let valid = version >> 5 == VERSION
            && (LENGTH.into()..=datagram.len()).contains(&length.into())
            && multiplier != 0
            && flags & (AUTHENTICATED | MULTIPOINT) == 0
            && mine != 0
            && (yours != 0 || matches!(state, State::AdminDown | State::Down));
        valid.then_some(Self { state, flags, multiplier, mine, yours, transmit, receive })
    }
}

pub struct Session {
    settings: Bfd,
    discriminator: u32,
    state: State,
    diagnostic: Diagnostic,
    /// The last packet, and when it came; until the detection time has passed.
    remote: Option<(Packet, Duration)>,
    /// Whether the router has yet to confirm the faster rate of a session that is up.
    polling: bool,
    owes_final: bool,
    /// When the last packet was sent, and its share of the interval, in hundredths. `None` makes one due at once.
    sent: Option<(Duration, u32)>,
    failed: bool,
    /// Whether it has sent nothing yet, and may continue the session of an earlier process.
    resuming: bool,
    paused: bool,
    /// The receive interval that the router may still go by, while it has not confirmed another.
    former_receive: Duration,
}

impl Session {
    /// `discriminator` must be random, and not zero. Time starts at zero.
    pub fn new(settings: Bfd, discriminator: u32, resuming: bool) -> Self {
        let (state, diagnostic) = (State::Down, Diagnostic::None);
        Self {
            settings,
            discriminator,
            state,
            diagnostic,
            remote: None,
            polling: false,
            owes_final: false,
            sent: None,
            failed: false,
            resuming,
            paused: false,
            former_receive: Duration::ZERO,
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn settings(&self) -> Bfd {
        self.settings
    }

    /// Changes the timers of a running session (section 6.8.3).
    pub fn configure(&mut self, settings: Bfd) {
        self.former_receive = self.former_receive.max(self.wanted().1);
        (self.settings, self.polling, self.sent) = (settings, self.state == State::Up, None);
    }

    /// Whether the path has failed since the last call. A router that switches BFD off is no failure (RFC 5882,
    /// section 3.2).
    pub fn take_failure(&mut self) -> bool {
        std::mem::take(&mut self.failed)
    }

    /// Makes the next packet say that the silence to come is no failure.
    pub fn shut_down(&mut self) {
        self.enter(State::AdminDown, Diagnostic::AdminDown);
    }

    /// Makes the next packet ask the router to wait as long as it keeps the routes of a restart, with the session up.
    /// Shutting down would not do: some routers, such as BIRD 2.0, take that for a failure.
    pub fn pause(&mut self) {
        (self.paused, self.polling, self.owes_final, self.sent) = (true, true, false, None);
    }

    fn enter(&mut self, state: State, diagnostic: Diagnostic) {
        (self.state, self.diagnostic, self.polling, self.sent) = (state, diagnostic, state == State::Up, None);
    }

    fn wanted(&self) -> (Duration, Duration) {
        let [transmit, receive] = [self.settings.transmit_milliseconds, self.settings.receive_milliseconds]
            .map(|it| Duration::from_millis(it.into()));
        let pause = Duration::from_secs(crate::bgp::RESTART_SECONDS.into()) / self.settings.multiplier.into();
        let transmit = if self.paused { transmit.max(pause) } else { transmit };
        (if self.state == State::Up { transmit } else { transmit.max(SLOW) }, receive)
    }

    pub fn receive(&mut self, now: Duration, datagram: &[u8]) {
        let Some(packet) = Packet::parse(datagram).filter(|_| self.state != State::AdminDown) else { return };
        if std::mem::take(&mut self.resuming) && packet.yours != 0 {
            (self.discriminator, self.state) =
                (packet.yours, if packet.state == State::Up { State::Init } else { State::Down });
        }
        if ![0, self.discriminator].contains(&packet.yours) {
            return;
        }
        self.remote = Some((packet, now));
        // The packet after the confirmation is the first that surely comes at the new rate.
        if !self.polling {
            self.former_receive = Duration::ZERO;
        }
        self.polling &= packet.flags & FINAL == 0;
        self.owes_final |= packet.flags & POLL != 0;
        match (self.state, packet.state) {
            (State::Init | State::Up, State::AdminDown) => self.enter(State::Down, Diagnostic::NeighbourDown),
            (State::Down, State::Down) => self.enter(State::Init, self.diagnostic),
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => {
                self.enter(State::Up, Diagnostic::None)
            }
            (State::Up, State::Down) => {
                self.failed = true;
                self.enter(State::Down, Diagnostic::NeighbourDown);
            }
            _ => {}
        }
    }

    /// Section 6.8.4.
    fn expiry(&self) -> Option<Duration> {
        self.remote.map(|(packet, heard)| {
            heard + packet.transmit.max(self.wanted().1).max(self.former_receive) * packet.multiplier.into()
        })
    }

    /// Section 6.8.7.
    fn next_packet(&self) -> Option<Duration> {
        let remote = self.remote.map(|(packet, _)| packet);
        let Some((sent, share)) = self.sent.filter(|_| !self.owes_final) else {
            return (remote.is_some() || !self.settings.passive).then_some(if self.resuming {
                LISTEN
            } else {
                Duration::ZERO
            });
        };
        let on_demand =
            |it: Packet| it.flags & DEMAND != 0 && (self.state, it.state) == (State::Up, State::Up) && !self.polling;
        let unwanted = remote.map_or(self.settings.passive, |packet| packet.receive.is_zero() || on_demand(packet));
        (!unwanted).then(|| sent + self.wanted().0.max(remote.map(|it| it.receive).unwrap_or_default()) * share / 100)
    }

    /// When [`Self::tick`] is next due.
    pub fn deadline(&self) -> Option<Duration> {
        self.expiry().into_iter().chain(self.next_packet()).min()
    }

    /// The packet to send now, if one is due. `random` spreads the packets in time.
    pub fn tick(&mut self, now: Duration, random: u32) -> Option<Vec<u8>> {
        if self.expiry().is_some_and(|expiry| now >= expiry) {
            (self.remote, self.failed) = (None, self.failed || self.state == State::Up);
            if matches!(self.state, State::Init | State::Up) {
                self.enter(State::Down, Diagnostic::Expired);
            }
        }
        self.next_packet().filter(|due| now >= *due)?;
        self.resuming = false;
        let flags = if std::mem::take(&mut self.owes_final) {
            FINAL
        } else {
            self.sent = Some((now, 75 + random % 16));
            if self.polling { POLL } else { 0 }
        };
        let (transmit, receive) = self.wanted();
        let yours = self.remote.map_or(0, |(packet, _)| packet.mine);
        let head =
            [VERSION << 5 | self.diagnostic as u8, (self.state as u8) << 6 | flags, self.settings.multiplier, LENGTH];
        let numbers = [self.discriminator, yours, transmit.as_micros() as u32, receive.as_micros() as u32, 0];
        Some(head.into_iter().chain(numbers.into_iter().flat_map(u32::to_be_bytes)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: Bfd =
        Bfd { receive_milliseconds: 300, transmit_milliseconds: 300, multiplier: 3, passive: false, minimum_ttl: 1 };

    /// Runs two sessions over these milliseconds, and counts the packets of the first.
    fn run(pair: &mut [Session; 2], millis: std::ops::Range<u64>, connected: bool) -> usize {
        let mut count = 0;
        for now in millis.map(Duration::from_millis) {
            for from in 0..2 {
                let packet = pair[from].tick(now, now.subsec_millis());
                count += usize::from(from == 0 && packet.is_some());
                packet.filter(|_| connected).into_iter().for_each(|packet| pair[1 - from].receive(now, &packet));
            }
        }
        count
    }

    fn up() -> [Session; 2] {
        let mut pair = [Session::new(SETTINGS, 1, false), Session::new(Bfd { passive: true, ..SETTINGS }, 2, false)];
        run(&mut pair, 0..10, true);
        assert!(pair.iter().all(|it| it.state == State::Up && !it.polling));
        pair
    }

    #[test]
    fn silence_is_a_failure_after_three_intervals_and_the_session_comes_back() {
        let pair = &mut up();
        assert!((34..=44).contains(&run(pair, 10..10_000, true)));
        run(pair, 10_000..10_600, false);
        assert!(!pair[0].take_failure());
        run(pair, 10_600..10_901, false);
        assert!(pair[0].take_failure() && pair[0].state() == State::Down);
        assert!(run(pair, 10_901..20_000, false) <= 13 && pair[1].deadline().is_none());
        run(pair, 20_000..21_100, true);
        assert_eq!(pair[0].state(), State::Up);
    }

    #[test]
    fn a_shutdown_is_no_failure() {
        let pair = &mut up();
        pair[0].shut_down();
        run(pair, 10..11, true);
        run(pair, 11..5000, false);
        assert_eq!((pair[1].state(), pair[1].take_failure()), (State::Down, false));
    }

    #[test]
    fn a_new_process_continues_a_paused_session_and_failures_are_quick_again() {
        let pair = &mut up();
        pair[0].pause();
        run(pair, 10..11, true);
        run(pair, 11..1500, false);
        pair[0] = Session::new(SETTINGS, 7, true);
        run(pair, 1500..5000, true);
        assert!(pair.iter_mut().all(|it| it.state == State::Up && !it.take_failure()));
        run(pair, 5000..5901, false);
        assert!(pair[1].take_failure());

        let pair = &mut up();
        pair[0].pause();
        run(pair, 10..11, true);
        run(pair, 11..30_000, false);
        assert!(!pair[1].take_failure());
        run(pair, 30_000..30_020, false);
        assert!(pair[1].take_failure());
    }

    #[test]
    fn timers_change_without_a_failure() {
        let pair = &mut up();
        for (start, interval) in [(10, 5000), (20_000, 20)] {
            let settings = Bfd { receive_milliseconds: interval, transmit_milliseconds: interval, ..SETTINGS };
            pair.iter_mut().for_each(|session| session.configure(settings));
            run(pair, start..start + 19_990, true);
            assert!(pair.iter_mut().all(|it| it.state == State::Up && !it.take_failure()));
        }
        run(pair, 39_990..40_060, false);
        assert!(pair[0].take_failure());
    }

    #[test]
    fn garbled_packets_are_ignored_or_leave_a_session_that_recovers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let pair = &mut up();
            let valid = pair[0].tick(Duration::from_millis(300), 0).unwrap();
            for _ in 0..30 {
                let mut packet = valid[..random.usize(20..=24)].to_vec();
                packet[random.usize(..20)] = random.u8(..);
                pair[1].receive(Duration::from_millis(300), &packet);
            }
            run(pair, 300..4000, true);
            assert!(pair.iter().all(|it| it.state == State::Up));
        }
    }
}
