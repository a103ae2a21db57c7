//! BFD with one router.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::rc::Rc;
use std::time::Duration;

use marline_kernel::peering::{Receiver, Way};
use marline_model::bgp::Bfd;
use marline_wire::bfd::{self, Session, State};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Findings {
    pub up: bool,
    pub failures: u64,
}

#[derive(Clone, PartialEq)]
pub struct Path {
    pub way: Way,
    pub source: IpAddr,
    pub multihop: bool,
}

/// Runs until it is dropped, and then tells the router that the silence is no failure.
pub struct Detector {
    pub path: Path,
    /// Whether the next agent is to continue the session.
    pub pauses: bool,
    pub findings: watch::Receiver<Findings>,
    shared: Rc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    session: RefCell<Session>,
    started: Instant,
    sender: UdpSocket,
    to: SocketAddr,
}

impl Shared {
    /// A packet that cannot be sent counts as lost.
    fn send_due(&self) {
        let packet = self.session.borrow_mut().tick(self.started.elapsed(), fastrand::u32(..));
        packet.into_iter().for_each(|packet| _ = self.sender.send_to(&packet, self.to));
    }

    async fn run(self: Rc<Self>, receiver: Receiver, multihop: bool, findings: watch::Sender<Findings>) {
        let mut buffer = [0; 64];
        loop {
            let deadline =
                self.session.borrow().deadline().unwrap_or(self.started.elapsed() + Duration::from_secs(3600));
            tokio::select! {
                // What has arrived counts before the detection time does.
                biased;
                Ok((length, hops)) = receiver.receive(&mut buffer) => {
                    let mut session = self.session.borrow_mut();
                    // Over one hop, only a packet that no router has passed on counts (RFC 5881, section 5).
                    if hops >= if multihop { session.settings().minimum_ttl.into() } else { 255 } {
                        session.receive(self.started.elapsed(), &buffer[..length]);
                    }
                }
                () = sleep_until(self.started + deadline) => {}
            }
            self.send_due();
            let mut session = self.session.borrow_mut();
            findings.send_if_modified(|old| {
                let new = Findings {
                    up: session.state() == State::Up,
                    failures: old.failures + u64::from(session.take_failure()),
                };
                std::mem::replace(old, new) != new
            });
        }
    }
}

impl Detector {
    pub fn start(path: Path, settings: Bfd, resuming: bool) -> marline_kernel::Result<Self> {
        let Path { ref way, source, multihop } = path;
        let port = if multihop { bfd::MULTIHOP_PORT } else { bfd::PORT };
        // A session keeps its source port, also when another agent continues it.
        let own_port = marline_model::fingerprint(way.to.to_string().as_bytes()) as u16;
        let (receiver, sender) = (way.bfd_receiver(source, port)?, way.bfd_sender(source, own_port)?);
        let session = Session::new(settings, fastrand::u32(1..), resuming).into();
        let shared = Rc::new(Shared { session, started: Instant::now(), sender, to: way.router(port) });
        let (found, findings) = watch::channel(Findings::default());
        let task = tokio::task::spawn_local(shared.clone().run(receiver, multihop, found));
        Ok(Self { path, pauses: false, findings, shared, task })
    }

    pub fn configure(&self, settings: Bfd) {
        if self.shared.session.borrow().settings() != settings {
            self.shared.session.borrow_mut().configure(settings);
            self.shared.send_due();
        }
    }
}

impl Drop for Detector {
    fn drop(&mut self) {
        self.task.abort();
        for _ in 0..3 {
            let last_word = if self.pauses { Session::pause } else { Session::shut_down };
            last_word(&mut self.shared.session.borrow_mut());
            self.shared.send_due();
        }
    }
}
