use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockFilter, SockRef};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{TABLE, message};
use crate::netfilter::{Reply, Socket};

/// Notices when another program changes one of Marline's tables, as a firewall's reload does.
pub(super) struct Monitor {
    table: &'static str,
    socket: Socket,
    readiness: AsyncFd<OwnedFd>,
}

impl Monitor {
    pub(super) fn open(table: &'static str, own_port: u32) -> io::Result<Self> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
        let socket = Socket::open()?;
        // The kernel reports every element of our own transactions too. This drops them by the port in the header.
        SockRef::from(socket.inner()).attach_filter(&[
            SockFilter::new((BPF_LD | BPF_W | BPF_ABS) as u16, 0, 0, 12),
            SockFilter::new((BPF_JMP | BPF_JEQ | BPF_K) as u16, 0, 1, own_port.to_be()),
            SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0),
            SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, u32::MAX),
        ])?;
        // An overflow costs a comparison of all rules, and another program's reload is many reports.
        setsockopt(socket.inner(), sockopt::RcvBufForce, &(8 << 20))?;
        socket.inner().add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        let readiness = crate::process::register(socket.inner().as_fd().try_clone_to_owned()?)?;
        Ok(Self { table, socket, readiness })
    }

    /// Waits until the table may have been changed. Dropping the future loses nothing.
    pub async fn disturbed(&mut self) {
        let table = self.table;
        let concerns =
            |reply: Reply| reply.kind <= message::DELETE_ELEMENTS && reply.attributes().get(TABLE).text() == table;
        loop {
            let Ok(mut ready) = self.readiness.ready(Interest::READABLE | Interest::ERROR).await else {
                // The runtime is shutting down.
                return std::future::pending().await;
            };
            let mut disturbed = false;
            loop {
                match self.socket.receive(libc::MSG_DONTWAIT) {
                    Ok(datagram) => disturbed |= Reply::all(datagram).any(concerns),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    // Reports were lost, and any of them may have mattered.
                    Err(_) => disturbed = true,
                }
            }
            ready.clear_ready();
            if disturbed {
                return;
            }
        }
    }
}
